"""Filtering an XMP packet."""

import re
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from tripmark.images.metadata.context import LOCATION, FilterContext

EMBEDDED_IMAGE = "an image in its XMP"
BASE64_IMAGE = re.compile(rb"""[>"']\s*(/9j/|iVBORw0KGgo)""")  # A JPEG or a PNG
# Properties that refer to thumbnails, gain maps, depth maps, videos or C2PA, which a copy lacks.
STALE_PROPERTY = re.compile(
    r"http://ns\.adobe\.com/(xap/1\.0/(Thumbnails|PageInfo)$|hdr-gain-map/)"
    r"|http://ns\.google\.com/photos/(dd/|1\.0/(container|depthmap|image|focus|audio)/"
    r"|1\.0/camera/(MotionPhoto|MicroVideo))"
    r"|http://ns\.apple\.com/(HDRGainMap|pixeldatainfo|depthData)/"
    r"|http://purl\.org/dc/terms/provenance$"
)
EXTENDED_XMP_PROPERTY = "http://ns.adobe.com/xmp/note/HasExtendedXMP"
ROTATED_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:\s*=\s*["']|>))[2-8]""")
# Local names in any namespace, because drones and photo managers define their own.
LOCATION_NAME = re.compile(
    r"(?i:\w*(gps|latitude|longt?itude|altitude)\w*|lat|lon|lng|coordinates|coverage|spatial"
    r"|(sub|shot|geo|dcterms)?location(created|shown|name)?|city|state|province(state)?"
    r"|country(code|name)?|locality)"
    r"|\w+(Lat|Lon|Lng)"
)
QUALIFIED_NAME = re.compile(r"[<\s](?!xmlns:)[\w.-]+:(\w+)")


def filter_xmp(xmp: bytes, context: FilterContext, keeps_extension: bool = False) -> bytes:
    """Reset the orientation, and remove images, stale references and the location.

    The packet is serialized again only if a property is removed.

    Args:
        xmp: The packet, which may be empty or malformed.
        context: The location option, and the log of what is dropped.
        keeps_extension: Whether the copy still has the JPEG's extended XMP segments.
    """
    xmp = ROTATED_ORIENTATION.sub(rb"\g<1>1", xmp)
    is_utf16 = b"\0" in xmp[:4]  # Stripping padding would then split a character.
    try:
        document = minidom.parseString(xmp if is_utf16 else xmp.strip(b"\0 \n"))
    except (ExpatError, ValueError, LookupError):
        return _filter_malformed_xmp(xmp, context)

    def should_remove(node: Any, value: str) -> bool:
        if BASE64_IMAGE.match(f">{value[:99]}".encode()):
            context.record_drop(EMBEDDED_IMAGE)
            return True
        is_namespace_declaration = node.prefix == "xmlns"
        is_location = not is_namespace_declaration and is_location_name(node.localName)
        if is_location and not context.keep_location:
            context.record_drop(LOCATION)
            return True
        uri = f"{node.namespaceURI}{node.localName}"
        if uri == EXTENDED_XMP_PROPERTY:
            return not keeps_extension
        return bool(STALE_PROPERTY.match(uri))

    original_xml = document.toxml()
    for element in document.getElementsByTagName("*"):
        for attribute in list(element.attributes.values()):
            if should_remove(attribute, attribute.value):
                element.removeAttributeNode(attribute)
        text = getattr(element.firstChild, "data", "")
        if should_remove(element, text) and element.parentNode:
            element.parentNode.removeChild(element)
    if document.toxml() == original_xml:
        return xmp
    return "\n".join(node.toxml() for node in document.childNodes).encode()


def is_location_name(local_name: str) -> bool:
    """Return whether a property with this name, without its prefix, holds a location."""
    return bool(LOCATION_NAME.fullmatch(local_name))


def has_location_property(xml: bytes) -> bool:
    """Return whether `xml` names a location property. It may be malformed, partial or UTF-16."""
    text = xml.replace(b"\0", b"").decode("latin-1")
    return any(map(is_location_name, set(QUALIFIED_NAME.findall(text))))


def _filter_malformed_xmp(xmp: bytes, context: FilterContext) -> bytes:
    """Keep or drop the whole packet, since single properties cannot be removed."""
    has_location = not context.keep_location and has_location_property(xmp)
    if has_location:
        context.record_drop(LOCATION)
    if has_location or BASE64_IMAGE.search(xmp):
        context.record_drop("its XMP, which is damaged and holds an image or a location")
        return b""
    return xmp
