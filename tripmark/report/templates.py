"""Rendering the Jinja templates. In HTML, text is escaped and images are embedded."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from tripmark.report.labels import format_number, get_label


def render(template_name: str, **values: object) -> bytes:
    """Render the file `template_name` of `report/templates` with `values`, as UTF-8."""
    is_html = ".html" in template_name
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=is_html,
        trim_blocks=not is_html,
        undefined=StrictUndefined,
    )
    environment.filters |= {"data_url": _to_data_url, "label": get_label, "number": format_number}
    text = environment.get_template(template_name).render(values)
    return f"{text}\n".encode()


def _to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"
