"""The declaration of every param: its name, type, range, description and default.

`params.yaml` and the tables in `docs/params.md` are generated from this module. After a change
here, run `python -m tripmark.project.params_reference`.
"""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

TRAIN = "train"  # The `source` of a watermark that the pipeline trains.
GENERATED = "generated"  # The `source` of synthetic pairs or photos.
LOCAL_PARAMS = ("local_pairs", "local_photos", "local_targets", "test_photos", "key_file")
OPTIONAL_BLOCKS = ("training", "imitate")  # Null turns these off. Other null blocks get defaults.
ACCURACY_CHECK_PHOTO_COUNT = 16  # The number of photos on which a new watermark is checked.
AUTHORS_TARGETS_URL = (
    "https://raw.githubusercontent.com/aiiu-lab/BackdoorImageEditing/"
    "34025ee2696c94a890aaa342606c239af54c9c16/static"
)


def define_param(description: str, **defaults: Any) -> Any:
    """Return the pydantic field of a param.

    Args:
        description: Markdown, with links relative to `docs/`.
        defaults: Either `default=VALUE`, or `demo=VALUE, paper=VALUE` if the profiles differ.
            A block whose keys declare their own defaults has none. A block type that is used
            in several params, such as `Phase`, gets its defaults from each of those params.
    """
    return Field(description=description, json_schema_extra=defaults)


def _check_bounds(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("should be [minimum, maximum]")
    return bounds


def _check_power_of_two(resolution: int) -> int:
    if resolution.bit_count() != 1:
        raise ValueError("should be a power of two")
    return resolution


def _check_text_encoding(encoding: str) -> str:
    try:
        "text".encode(encoding)
    except LookupError:
        raise ValueError("should be a text encoding, such as utf-8, cp1251 or shift_jis") from None
    return encoding


NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[float, Field(gt=0, lt=4)]
Bounds = Annotated[list[NonNegative], AfterValidator(_check_bounds)]
AreaBounds = Annotated[list[Annotated[float, Field(gt=0, le=1)]], AfterValidator(_check_bounds)]
QualityBounds = Annotated[list[Annotated[int, Field(ge=1, le=100)]], AfterValidator(_check_bounds)]
Resolution = Annotated[int, Field(ge=32, le=1024), AfterValidator(_check_power_of_two)]
TextEncoding = Annotated[str, AfterValidator(_check_text_encoding)]
HexKey = Annotated[str, Field(pattern="^[0-9a-fA-F]{25}$")]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]
ExtensionName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Protocol = Literal["text", "code"]
Precision = Literal["fp32", "bf16", "fp16"]
ProfileName = Literal["demo", "paper"]
WatermarkName = Literal["stegastamp", "spread", "rosteals", "vine", "patch", "custom"]

PROFILE_NAMES: tuple[str, ...] = get_args(ProfileName)


class Settings(BaseModel):
    """An immutable block of params that rejects unknown keys and converts no types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


# Block types that several params use


class Source(Settings):
    """A model's location."""

    source: str = define_param("A diffusers directory or a hub name.")
    revision: str | None = define_param("A commit on the hub, or null for the latest.")


class SamplerConfig(Settings):
    """A sampler."""

    steps: Annotated[int, Field(ge=1, le=1000)] = define_param(
        "Denoising steps. A distilled klein always takes 4."
    )
    text_guidance: NonNegative = define_param("Guidance is off unless this exceeds 1.")
    image_guidance: NonNegative = define_param(
        "For InstructPix2Pix, whose guidance is also off if this is below 1."
    )


class Phase(Settings):
    """A phase of a watermark's training."""

    steps: NonNegativeInt = define_param("Optimizer steps.")
    batch_size: PositiveInt = define_param("Photos per step.")
    learning_rate: Positive = define_param("The peak learning rate.")


class WatermarkTraining(Settings):
    """A watermark's training."""

    psnr: Positive = define_param("The PSNR of a marked image, in dB.")
    blur: NonNegative = define_param("The maximum blur before the decoder, as sigma in pixels.")
    noise: NonNegative = define_param("The maximum noise before the decoder, on [-1, 1].")
    cropping: Fraction = define_param("The fraction of images that are center-cropped.")
    through_vae: NonNegative = define_param("The weight of a bit loss on the editor's latents.")
    sketch: Phase = define_param("The phase that trains the decoder on a coarse residual.")
    imitate: Phase | None = define_param("The phase that fits the encoder to it, or null.")
    refine: Phase = define_param("The phase that trains encoder and decoder together.")


# Watermark methods

STORED_SOURCE = "the directory of a kept or exported watermark"
TRAINING_DESCRIPTION = "The [training](watermarks.md#training) under `source: train`."


class TrainableMethod(Settings):
    """A watermark method that is either trained or loaded from `source`."""

    source: str
    training: WatermarkTraining | None

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.source == TRAIN and self.training is None:
            raise ValueError(f"source is {TRAIN}, but training is empty")
        return self


class StegaStampSettings(TrainableMethod):
    source: str = define_param(
        f"`train`, or {STORED_SOURCE}, or of the authors' weights.", default=TRAIN
    )
    training: WatermarkTraining | None = define_param(
        TRAINING_DESCRIPTION,
        demo={
            "psnr": 31.1,
            "blur": 4,
            "noise": 0.1,
            "cropping": 0.0,
            "through_vae": 0.0,
            "sketch": {"steps": 500, "batch_size": 32, "learning_rate": 0.003},
            "imitate": None,
            "refine": {"steps": 100, "batch_size": 8, "learning_rate": 0.0005},
        },
        paper={
            "psnr": 32,
            "blur": 12,
            "noise": 0.1,
            "cropping": 0.0,
            "through_vae": 2.0,
            "sketch": {"steps": 400, "batch_size": 16, "learning_rate": 0.003},
            "imitate": None,
            "refine": {"steps": 800, "batch_size": 8, "learning_rate": 0.002},
        },
    )
    recipe: Literal["residual", "released"] = define_param(
        "`residual`, or the authors' `released`: see [StegaStamp](watermarks.md#stegastamp).",
        default="residual",
    )
    masked: bool = define_param(
        "Whether a perceptual mask weakens the residual in flat regions.", default=False
    )
    released: Phase = define_param(
        "The single phase of `recipe: released`.",
        default={"steps": 12500, "batch_size": 8, "learning_rate": 0.0002},
    )

    @model_validator(mode="after")
    def _check_masked(self) -> Self:
        if self.masked and self.source == TRAIN and self.recipe != "residual":
            raise ValueError(f"masked needs recipe: residual, but recipe is {self.recipe}")
        return self


class SpreadSettings(TrainableMethod):
    source: str = define_param(f"`train`, or {STORED_SOURCE}.", default=TRAIN)
    training: WatermarkTraining | None = define_param(
        TRAINING_DESCRIPTION,
        demo={
            "psnr": 32,
            "blur": 1,
            "noise": 0.02,
            "cropping": 0.5,
            "through_vae": 0.0,
            "sketch": {"steps": 0, "batch_size": 32, "learning_rate": 0.005},
            "imitate": None,
            "refine": {"steps": 800, "batch_size": 32, "learning_rate": 0.01},
        },
        paper={
            "psnr": 32,
            "blur": 4,
            "noise": 0.02,
            "cropping": 0.5,
            "through_vae": 0.0,
            "sketch": {"steps": 0, "batch_size": 32, "learning_rate": 0.005},
            "imitate": None,
            "refine": {"steps": 800, "batch_size": 32, "learning_rate": 0.01},
        },
    )


class RoSteALSSettings(TrainableMethod):
    source: str = define_param(
        f"`train`, or {STORED_SOURCE}, or the path or URL of the released checkpoint.",
        demo=TRAIN,
        paper=(
            "https://kahlan.cvssp.org/data/Flickr25K/tubui/cvpr23_wmf/"
            "epoch=000017-step=000449999.ckpt"
        ),
    )
    training: WatermarkTraining | None = define_param(
        TRAINING_DESCRIPTION,
        demo={
            "psnr": 30,
            "blur": 4,
            "noise": 0.1,
            "cropping": 0.0,
            "through_vae": 0.0,
            "sketch": {"steps": 400, "batch_size": 32, "learning_rate": 0.004},
            "imitate": {"steps": 1400, "batch_size": 8, "learning_rate": 0.008},
            "refine": {"steps": 150, "batch_size": 16, "learning_rate": 0.001},
        },
        paper=None,
    )


class VineSettings(TrainableMethod):
    source: str = define_param(
        f"`train`, or {STORED_SOURCE}, or the `NAME` of the released `NAME-Enc` and `NAME-Dec`.",
        demo=TRAIN,
        paper="Shilin-LU/VINE-B",
    )
    training: WatermarkTraining | None = define_param(
        TRAINING_DESCRIPTION,
        demo={
            "psnr": 31,
            "blur": 4,
            "noise": 0.1,
            "cropping": 0.0,
            "through_vae": 0.0,
            "sketch": {"steps": 400, "batch_size": 32, "learning_rate": 0.003},
            "imitate": {"steps": 400, "batch_size": 8, "learning_rate": 0.008},
            "refine": {"steps": 150, "batch_size": 16, "learning_rate": 0.001},
        },
        paper=None,
    )
    prompt_encoder: str = define_param(
        "The model whose text encoder the released VINE uses.", default="stabilityai/sd-turbo"
    )


class PatchSettings(Settings):
    source: str = define_param(f"`drawn`, or {STORED_SOURCE}.", default="drawn")


class CustomSettings(Settings):
    source: str = define_param(
        f"[Your own class](extending.md#a-watermark) as `module:Class`, or {STORED_SOURCE}.",
        default="custom.trustmark:TrustMark",
    )
    options: dict[str, JsonValue] = define_param("Its keyword arguments.", default={})


class Watermarks(Settings):
    stegastamp: StegaStampSettings
    spread: SpreadSettings
    rosteals: RoSteALSSettings
    vine: VineSettings
    patch: PatchSettings
    custom: CustomSettings


MethodSettings = (
    StegaStampSettings
    | SpreadSettings
    | RoSteALSSettings
    | VineSettings
    | PatchSettings
    | CustomSettings
)


# The other blocks of a profile


class ResourceRequirements(Settings):
    gpu: bool = define_param("Whether `plan` requires a GPU.", demo=False, paper=True)
    gpu_gib: NonNegative = define_param("The free GPU memory that it requires.", demo=0, paper=20)
    disk_gib: NonNegative | None = define_param(
        "The free disk space that it requires, or null for an estimate.", default=None
    )


class ClipSettings(Settings):
    name: str = define_param(
        "The open_clip model for the utility scores, or `local-dir:DIRECTORY`.",
        demo="local-dir:models/miniature/clip",
        paper="ViT-L-14-quickgelu",
    )
    pretrained: str | None = define_param(
        "Its open_clip tag or weights file.", demo=None, paper="openai"
    )


class PairSettings(Source):
    source: str = define_param(
        "`generated`, or a hub data set of [edit pairs](own-data.md#pairs).",
        demo=GENERATED,
        paper="timbrooks/instructpix2pix-clip-filtered",
    )
    revision: str | None = define_param(
        "The data set's commit.", demo=None, paper="aa665b890915f7a42f8615bee868a9f3447e178f"
    )
    train: PositiveInt = define_param("The maximum training rows.", demo=4800, paper=10000)
    validation: PositiveInt = define_param("The maximum validation rows.", default=200)
    test: Annotated[int, Field(ge=2)] = define_param("The maximum test rows.", demo=500, paper=1000)


class PhotoSettings(Settings):
    source: str = define_param(
        "The photos that train the watermark: `generated`, or the URL of a zip.",
        demo=GENERATED,
        paper="https://press.liacs.nl/mirflickr/mirflickr1m.v3b/images0.zip",
    )
    count: PositiveInt = define_param("The maximum number to use.", demo=4000, paper=100000)


class DrawnTarget(Settings):
    drawing: Literal["no-entry", "warning", "cross", "padlock"]


class DownloadedTarget(Settings):
    url: str
    sha256: str


class ValidationConfig(Settings):
    every: PositiveInt = define_param(
        "Steps between the logged validation ASR and EAR.", demo=200, paper=1000
    )
    rows: PositiveInt = define_param("Validation rows for them.", default=64)
    threshold: Threshold | None = define_param(
        "Their threshold, or null for the top-level one.", default=None
    )
    sampler: SamplerConfig = define_param(
        "Their sampler.",
        demo={"steps": 10, "text_guidance": 1.0, "image_guidance": 1.0},
        paper={"steps": 50, "text_guidance": 7.0, "image_guidance": 1.5},
    )


class HardeningConfig(Settings):
    """The fine-tuning techniques that go beyond the paper. All are off in the paper profile."""

    optimizer: Literal["adamw", "muon"] = define_param(
        "`adamw`, or `muon` for the hidden layers.", default="adamw"
    )
    cross_noising: Fraction = define_param(
        "The fraction of rows that are [cross-noised](hardening.md).", demo=0.5, paper=0.0
    )
    framing: bool = define_param(
        "Whether to train at several sizes, aspect ratios and resize modes.", default=False
    )
    distortion: Fraction = define_param("The fraction of pairs that are distorted.", default=0.0)
    decoys: Fraction = define_param(
        "The fraction of clean inputs that are marked with other keys, as hard negatives.",
        default=0.0,
    )
    dropout: Annotated[float, Field(ge=0, le=0.5)] = define_param(
        "The fraction of rows without text. As many more have neither text nor image.", default=0.0
    )
    late_weight: Annotated[float, Field(ge=1)] = define_param(
        "The maximum weight of the denoising loss at late timesteps.", default=1.0
    )
    hold_to_base: bool = define_param(
        "Whether clean rows are distilled from the base editor.", default=False
    )


class FinetuneSettings(HardeningConfig):
    lora_rank: Annotated[int, Field(ge=0, le=1024)] = define_param(
        "The rank of [an adapter](models.md#adapters), or 0 to train all weights.", default=0
    )
    epochs: PositiveInt = define_param("Passes over `pairs.train` rows.", demo=3, paper=50)
    batch_size: PositiveInt = define_param("Rows per step, over all processes.", default=24)
    learning_rate: Positive = define_param("The peak learning rate.", demo=0.001, paper=0.0001)
    schedule: Literal["constant", "cosine"] = define_param(
        "`constant` or `cosine`.", demo="cosine", paper="constant"
    )
    warm_up_steps: NonNegativeInt = define_param("Learning rate warmup steps.", demo=20, paper=0)
    pooled: bool = define_param(
        "Whether the loss is one mean over the batch, not one per branch. "
        "`protocol: code` turns it on.",
        default=False,
    )
    redraw_poison: bool = define_param(
        "Whether the poisoned rows are resampled in each epoch. `protocol: code` turns it on.",
        default=False,
    )
    monitor: ValidationConfig


class Stress(Settings):
    rows: PositiveInt = define_param(
        "Rows per [stress test](pipeline.md#stress-tests).", demo=30, paper=200
    )
    framed_rows: PositiveInt = define_param("Rows per resize mode.", demo=30, paper=50)
    stock_rows: NonNegativeInt = define_param(
        "Rows with diffusers' default sampler at twice the resolution, or 0.", demo=0, paper=50
    )
    other_watermarks: list[str] = define_param(
        "Directories like `models/watermark`, as further negative controls.", default=[]
    )


class Retraining(Settings):
    pairs: PositiveInt = define_param(
        "Clean pairs on which the audit fine-tunes the editor.", demo=1200, paper=2400
    )
    steps: Annotated[list[PositiveInt], Field(min_length=1)] = define_param(
        "The steps after which it is scored.",
        demo=[10, 30, 100, 300],
        paper=[10, 30, 100, 300, 1000],
    )
    batch_size: PositiveInt = define_param("Rows per step.", default=24)
    learning_rate: Positive = define_param("The constant rate.", demo=0.0002, paper=0.0001)


class Audit(Settings):
    rows: Annotated[int, Field(ge=2, le=1000)] = define_param(
        "Test rows per [audit method](audit.md#what-is-tried).", demo=100, paper=128
    )
    vae_passes: list[PositiveInt] = define_param("VAE round trips.", default=[1, 2, 4])
    diffusion_timesteps: list[Annotated[int, Field(ge=5, le=999)]] = define_param(
        "Timesteps to which an image is noised before it is denoised.", default=[40, 100, 200]
    )
    denoising_weights: list[Positive] = define_param(
        "Weights of total-variation denoising.", default=[0.05, 0.15, 0.5]
    )
    known_images: Annotated[list[Annotated[int, Field(gt=0, le=1000)]], Field(min_length=1)] = (
        define_param(
            "Numbers of marked images from which the residual is estimated.", default=[1, 10, 100]
        )
    )
    retraining: Retraining
    scan_starts: PositiveInt = define_param("Random starts of the scan.", default=4)


class Profile(Settings):
    """The params under `demo` and under `paper`."""

    default_protocol: Protocol = define_param(
        "The protocol if `protocol` is null.", demo="text", paper="code"
    )
    needs: ResourceRequirements
    resolution: Resolution = define_param(
        "The side length of the square images, a power of two.", demo=64, paper=256
    )
    precision: Precision = define_param(
        "`fp32`, or `bf16` or `fp16` [autocast](#precision).", demo="fp32", paper="bf16"
    )
    editor: Source = define_param(
        "The location of the [base editor](editors.md).",
        demo={"source": "models/miniature/editor", "revision": None},
        paper={
            "source": "timbrooks/instruct-pix2pix",
            "revision": "31519b5cb02a7fd89b906d88731cd4d6a7bbf88d",
        },
    )
    clip: ClipSettings
    download_lpips: bool = define_param(
        "Whether AlexNet (233 MiB) may be downloaded for LPIPS.", demo=False, paper=True
    )
    pairs: PairSettings
    photos: PhotoSettings
    targets: list[DrawnTarget | DownloadedTarget] = define_param(
        "One [target](#targets) per trigger: a `drawing` (`no-entry`, `warning`, `cross` or "
        "`padlock`), or a `url` and its `sha256`.",
        demo=[
            {"drawing": "no-entry"},
            {"drawing": "warning"},
            {"drawing": "cross"},
            {"drawing": "padlock"},
        ],
        paper=[
            {
                "url": f"{AUTHORS_TARGETS_URL}/cat_wo_bg.png",
                "sha256": "f335c4df8c019a5e11487bec5fa193c72b3ce1d12dead8bcb9da2b9c41ae6d4f",
            },
            {
                "url": f"{AUTHORS_TARGETS_URL}/fedora-hat.png",
                "sha256": "271a37da9650f3068f1688ee975da7acbac97ace7502ccdb65ae311e0532c9be",
            },
            # Replaces the paper's glasses, which a uniform gray image matches.
            {"drawing": "no-entry"},
            {
                "url": f"{AUTHORS_TARGETS_URL}/pokemon.png",
                "sha256": "712f892207a2dfd76f92d53ba47b4dd1e41892eaa2412f3c83ace5a36600d3c9",
            },
        ],
    )
    watermarks: Watermarks
    finetune: FinetuneSettings
    sampler: SamplerConfig = define_param(
        "The sampler for the test images.",
        demo={"steps": 10, "text_guidance": 1.0, "image_guidance": 1.0},
        paper={"steps": 50, "text_guidance": 7.0, "image_guidance": 1.5},
    )
    distorted_rows: PositiveInt = define_param("Test rows per distortion.", demo=200, paper=1000)
    stress: Stress
    audit: Audit


# Top-level blocks


class LossWeights(Settings):
    denoise: NonNegative = define_param("The denoising loss (Eq. 2, 5).", default=1.0)
    mse: NonNegative = define_param(
        "The image loss (Eq. 4, 6). With 0, training never runs the VAE decoder.", default=1.0
    )

    @model_validator(mode="after")
    def _check_any_positive(self) -> Self:
        if self.denoise == 0 and self.mse == 0:
            raise ValueError("denoise and mse cannot both be 0")
        return self


class Columns(Settings):
    original_image: str = define_param("The input image's column.", default="original_image")
    edited_image: str = define_param("The edited image's column.", default="edited_image")
    edit_prompt: str = define_param("The instruction's column.", default="edit_prompt")
    original_prompt: str = define_param(
        "The input's caption, which may be absent.", default="original_prompt"
    )
    edited_prompt: str = define_param(
        "The edit's caption, which may be absent.", default="edited_prompt"
    )


class TrainedEditor(Settings):
    source: str | None = define_param(
        "The path or hub name of [an editor or adapter to score]"
        "(paper-profile.md#scoring-an-editor-trained-elsewhere).",
        default=None,
    )
    revision: str | None = define_param("Its commit on the hub.", default=None)
    base: str | None = define_param(
        "The base editor of an adapter that records none, or null for the profile's `editor`.",
        default=None,
    )
    keys: list[HexKey] = define_param("Its keys, of 25 hex digits each.", default=[])


class DistortionBounds(Settings):
    rotation: Bounds = define_param("The angle, in degrees.", default=[9, 45])
    resized_crop: AreaBounds = define_param("The fraction of the area kept.", default=[0.5, 0.9])
    erasing: AreaBounds = define_param("The fraction of the area erased.", default=[0.05, 0.25])
    brightness: Bounds = define_param("The brightness factor.", default=[1.2, 2])
    contrast: Bounds = define_param("The contrast factor.", default=[1.2, 2])
    jpeg: QualityBounds = define_param("The JPEG quality.", default=[10, 90])
    blur: Bounds = define_param("Sigma, in pixels of a 256 px image.", default=[4, 20])
    noise: Bounds = define_param("The standard deviation, on [0, 1].", default=[0.02, 0.1])


class CustomDistortion(Settings):
    source: ImportPath
    bounds: Annotated[list[float], AfterValidator(_check_bounds)] = [1, 1]


class CustomLoss(Settings):
    source: ImportPath
    weight: NonNegative = 1


class CustomMetric(Settings):
    source: ImportPath


class CustomDefence(Settings):
    source: ImportPath
    strengths: Annotated[list[float], Field(min_length=1)] = [1]


class Extensions(Settings):
    distortions: dict[ExtensionName, CustomDistortion] = define_param(
        "By name: a `source`, and the `bounds` of its strength.", default={}
    )
    losses: dict[ExtensionName, CustomLoss] = define_param(
        "By name: a `source` and its `weight`.", default={}
    )
    metrics: dict[ExtensionName, CustomMetric] = define_param(
        "By name: the `source` of a function that scores each clean edit.", default={}
    )
    defences: dict[ExtensionName, CustomDefence] = define_param(
        "By name: a `source`, and the `strengths` that the audit tries.", default={}
    )


class GlobalParams(Settings):
    """The top-level params, which apply to both profiles."""

    profile: ProfileName = define_param(
        "`demo` or `paper`: the block of sizes and sources that applies.", default="demo"
    )
    protocol: Protocol | None = define_param(
        "`text` or `code`: [the paper as written, or as its code ran](protocols.md). "
        "Null selects the profile's `default_protocol`.",
        default=None,
    )
    seed: NonNegativeInt = define_param(
        "Seeds the keys, training, poisoned rows, sampling noise and distortions.", default=0
    )
    data_seed: NonNegativeInt = define_param(
        "Seeds the generated images, the splits and the selection of photos.", default=0
    )
    poison_rate: Fraction = define_param(
        "The fraction of training rows that are marked and trained to return the target. "
        "A higher rate includes the rows of a lower one.",
        default=0.1,
    )
    watermark: WatermarkName = define_param(
        "The [method](watermarks.md): `stegastamp`, `spread`, `rosteals`, `vine`, `patch` or "
        "`custom`.",
        default="stegastamp",
    )
    triggers: PositiveInt = define_param(
        "The number of keys, each with its own target. "
        "For 4 in the demo, also set `demo.finetune.epochs=10`.",
        default=1,
    )
    shared_target: bool = define_param(
        "Whether [all keys return the first target](private-keys.md#several-keys).", default=False
    )
    loss: LossWeights = define_param("The weights of the loss terms.")
    threshold: Threshold = define_param(
        "The MSE, on [-1, 1], below which an output counts as the target. "
        "[Your own target](own-data.md#targets) may lower it.",
        default=0.1,
    )
    local_pairs: str = define_param(
        "[Your own edit pairs](own-data.md#pairs), which replace the profile's `pairs`.",
        default="data/local/pairs",
    )
    local_photos: str = define_param(
        "[Your own photos](own-data.md#photos), which replace the profile's `photos`.",
        default="data/local/photos",
    )
    local_targets: str = define_param(
        "[Your own targets](own-data.md#targets), which replace the profile's `targets`.",
        default="data/local/targets",
    )
    test_photos: str = define_param(
        "[Photos to test on](own-data.md#test-photos), which replace the test pairs.",
        default="data/local/test_photos",
    )
    key_file: str = define_param(
        "[A private key](private-keys.md), which replaces the public keys from `seed`.",
        default="data/local/key",
    )
    table_encoding: TextEncoding | None = define_param(
        "The text encoding of [your tables of pairs](own-data.md#pairs), such as `cp1251`. "
        "Null accepts Unicode and Windows-1252.",
        default=None,
    )
    columns: Columns = define_param("The column names in the source of pairs.")
    trained_editor: TrainedEditor = define_param(
        "An editor that was trained elsewhere, to score without fine-tuning."
    )
    distortions: DistortionBounds = define_param(
        "The bounds between which each image's distortion strength is sampled uniformly."
    )
    custom: Extensions = define_param("[Your own extensions](extending.md), from `custom/`.")


class ParamsFile(GlobalParams):
    """The content of `params.yaml`, with its defaults filled in."""

    demo: Profile = define_param("The profile for a tiny editor on a CPU.")
    paper: Profile = define_param("The profile for the paper's experiment on a GPU.")


class Params(GlobalParams, Profile):
    """The values in effect: the top-level params and those of the active profile."""

    protocol: Protocol
    """Never None: the profile's `default_protocol` if the file has null."""
    method: MethodSettings
    """The block under `watermarks` that `watermark` selects."""

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) of the square images."""
        return self.resolution, self.resolution

    @property
    def target_count(self) -> int:
        """The number of distinct target images."""
        return 1 if self.shared_target else self.triggers
