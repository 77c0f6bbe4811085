"""Runs the examples in the README and the docs, and checks their links and the reference."""

import ast
import re
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_runner import invoke_command, read_csv
from factories import make_nifti
from PIL import Image
from tiny_recipes import COMMANDS, use_tiny_recipes

# The workflows must be imported before `export_run` is patched, or they would keep the mock.
import tfaddle.workflow
import tfunc.workflow
from tfaddle.data.phantoms import write_phantoms as write_livers
from tfunc.data.phantoms import write_phantoms as write_brains

ROOT = Path(__file__).parents[1]
README, DOCS, RELEASED = ROOT / "README.md", ROOT / "docs", ROOT / "tests/released_examples"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
RELEASED_PAGES = sorted(RELEASED.glob("*.md"))
CODE_BLOCK = re.compile(r"^(?:<!-- parse only: (.+) -->\n)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)

# These map a path in the examples to its source in `stored_runs`.
INPUT_FILES = {
    "scans": "livers/images",
    "reads.csv": "livers/ratings.csv",
    "new_reader.csv": "livers/outside.csv",
    "select.csv": "livers/gold_select.csv",
    "test.csv": "livers/gold_test.csv",
    "biopsies.csv": "livers/gold_test.csv",
    "new_scans": "livers/images",
    "t1": "brains/train_t1",
    "t2": "brains/train_t2",
    "pairs/t1": "brains/val_t1",
    "pairs/t2": "brains/val_t2",
    "new_t1": "brains/test_t1",
    "test_t1": "brains/test_t1",
    "test_t2": "brains/test_t2",
    "head_ct": "brains/test_t2",
}
# The runs that a page uses without training them.
STORED_RUNS = {
    "runs/liver": "tfaddle/selected",
    "runs/t1_to_t2": "tfunc/uninterrupted",
    "runs/dropout": "tfunc/uninterrupted",
    "runs/flipout": "tfunc/uninterrupted",
}
TRAINING_SUBCOMMANDS = ("train", "demo")
PHANTOM_WRITERS = {
    "tfaddle": lambda directory, _: write_livers(directory, patients=48, size=24),
    "tfunc": partial(write_brains, subjects=24, size=16),
}
# These are appended to the documented options. They limit the duration, and avoid a download.
TRAINING_OVERRIDES = {
    "tfaddle": ["--epochs", "1", "--weights", "none"],
    "tfunc": ["--epochs", "1"],
}
# The blocks that are only parsed, by page and by the reason in their marker.
PARSE_ONLY_BLOCKS = [
    ("docs/guides/serving.md", "needs Docker"),
    ("docs/guides/serving.md", "needs a server"),
    ("docs/guides/training.md", "needs several machines"),
]
PATCHED_FUNCTIONS = [
    # No example reads the output of these, and they take most of the time.
    "tfcommon.runs.publishing.export_run",
    "tfcommon.reports.page.write_run_report",
    "tfunc.workflow.evaluation.write_comparison",
    "tfunc.workflow.refitting.write_initial_report",
    "tfunc.workflow.training.write_initial_report",
    # One epoch is too short to pass this check.
    "tfunc.training.collapse_detection.find_collapse",
]


@dataclass(frozen=True)
class CodeBlock:
    parse_only_reason: str
    language: str
    source: str

    @property
    def is_executable(self):
        return not self.parse_only_reason


def read_blocks(page):
    return [CodeBlock(*groups) for groups in CODE_BLOCK.findall(page.read_text("utf-8"))]


def list_commands(block):
    """The argument lists of the `tfaddle` and `tfunc` commands in a shell block."""
    if block.language != "sh":
        return []
    lines = [line.removeprefix("./dev ") for line in block.source.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.split(" ")[0] in COMMANDS]


def list_page_commands(page):
    return [command for block in read_blocks(page) for command in list_commands(block)]


def has_examples(page):
    return any(block.language == "python" or list_commands(block) for block in read_blocks(page))


def dump_python_examples(page):
    """The syntax trees of the executed Python blocks, which exclude comments and layout."""
    blocks = [block for block in read_blocks(page) if block.is_executable]
    return {ast.dump(ast.parse(block.source)) for block in blocks if block.language == "python"}


def is_in_docs(released_page):
    documented = set().union(*map(dump_python_examples, PAGES))
    return dump_python_examples(released_page) <= documented


def copy_files(sources, source_directory):
    for destination, source in sources.items():
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / source).copy(destination)


def run_demo(program, *arguments):
    """Runs a demo for one epoch, on little data and with the tiny default recipe."""
    demo = import_module(f"{program}.demo")
    recipe = import_module(f"{program}.recipes").RECIPES["default"]
    with (
        patch.object(demo, "run_demo", partial(demo.run_demo, epochs=1)),
        patch.object(demo, "write_phantoms", PHANTOM_WRITERS[program]),
        patch.object(demo.workflow, "train", partial(demo.workflow.train, recipe=recipe)),
    ):
        invoke_command(COMMANDS[program], "demo", *arguments)


def run_training_command(command, cache_directory):
    """Runs `train` or `demo`, or copies the output of a command that differs only in `--out`."""
    program, subcommand, *arguments = command
    options = COMMANDS[program].commands[subcommand].make_context(subcommand, [*arguments]).params
    output_directory = options.pop("out")
    cache_key = repr((program, subcommand, sorted(options.items())))
    cached_output = cache_directory / sha256(cache_key.encode()).hexdigest()
    if output_directory.exists():
        shutil.rmtree(output_directory)
    if cached_output.exists():
        cached_output.copy(output_directory)
        return
    if subcommand == "demo":
        run_demo(program, *arguments)
    else:
        invoke_command(COMMANDS[program], subcommand, *arguments, *TRAINING_OVERRIDES[program])
    output_directory.copy(cached_output)


def run_commands(commands, cache_directory):
    for command in commands:
        program, subcommand, *arguments = command
        if subcommand in TRAINING_SUBCOMMANDS:
            run_training_command(command, cache_directory)
        else:
            invoke_command(COMMANDS[program], subcommand, *arguments)


def build_tiny_backbone(image_shape, *_):
    image = keras.Input(image_shape)
    return keras.Model(image, keras.layers.Conv2D(4, 3, strides=4)(image))


def prepare_inputs_example(namespace, rng):
    make_nifti(rng.random((4, 16, 16), np.float32)).to_filename("t1.nii.gz")
    namespace["gan"] = tfunc.UncertainCycleGAN()
    namespace["gan"].compile()


def prepare_serving_example(namespace, rng):
    # The test compares the export with the Keras model, so the verification process is redundant.
    with (
        patch("tfcommon.serving.warm_up.start_replay"),
        patch("tfcommon.runs.export._check_outputs"),
    ):
        tfaddle.workflow.export(tfaddle.Run("runs/liver"))
    namespace["images"] = rng.random((3, 24, 24, 1), np.float32)


def prepare_distributed_example(namespace, rng):
    # A multi-worker strategy cannot be created once TensorFlow has run an operation.
    distribute = SimpleNamespace(MultiWorkerMirroredStrategy=tf.distribute.get_strategy)
    namespace["tf"] = SimpleNamespace(distribute=distribute)
    namespace["images"] = rng.random((4, 96, 96, 1), np.float32)
    namespace["raters"] = namespace["labels"] = np.arange(4)


def prepare_pairs_example(namespace, rng):
    names = sorted(path.name for path in Path("pairs/t1").iterdir())
    rows = [f"pairs/t1/{name},pairs/t2/{name}" for name in names]
    Path("pairs.csv").write_text("\n".join(["source,target", *rows]))
    for index, name in enumerate(names):
        (directory := Path(f"bids/sub-{index}/anat")).mkdir(parents=True)
        for contrast in ("1", "2"):
            volume = tfunc.read_scan(f"pairs/t{contrast}/{name}").pixels[..., 0].repeat(3, axis=0)
            make_nifti(volume).to_filename(directory / f"sub-{index}_T{contrast}w.nii.gz")


def prepare_masks_example(namespace, rng):
    Path("test_masks").mkdir()
    for path in Path("test_t1").iterdir():
        mask = np.zeros(tfunc.read_scan(path).pixels.shape[1:3], np.uint8)
        mask[6:9, 6:9] = 1
        Image.fromarray(mask).save(Path("test_masks", path.name))


EXAMPLE_SETUP = {
    DOCS / "guides/calibration.md": prepare_masks_example,
    DOCS / "guides/translation.md": prepare_pairs_example,
    DOCS / "guides/inputs.md": prepare_inputs_example,
    DOCS / "guides/serving.md": prepare_serving_example,
    DOCS / "guides/training.md": prepare_distributed_example,
    RELEASED / "inputs.md": prepare_inputs_example,
    RELEASED / "serving.md": prepare_serving_example,
    RELEASED / "runs.md": prepare_distributed_example,
}


@pytest.fixture(scope="module")
def training_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("training_outputs")


@pytest.fixture
def workspace(tmp_path, monkeypatch, stored_runs):
    """A working directory with the files and runs that the examples read, and tiny networks."""
    monkeypatch.chdir(tmp_path)
    copy_files(INPUT_FILES | STORED_RUNS, stored_runs)
    tiny_cyclegan = partial(tfunc.UncertainCycleGAN, recipe="default")
    monkeypatch.setattr(tfunc, "UncertainCycleGAN", tiny_cyclegan)
    monkeypatch.setattr("tfaddle.models.construction.resnet18", build_tiny_backbone)
    monkeypatch.setattr("tfunc.uncertainty.calibration._STEPS", 10)
    with use_tiny_recipes(), ExitStack() as patches:
        for name in PATCHED_FUNCTIONS:
            patches.enter_context(patch(name, return_value=None))
        yield


def test_readme_commands_run(workspace, training_cache):
    run_commands(list_page_commands(README), training_cache)
    assert len(read_csv("grades.csv")) == len(list(Path("new_scans").iterdir()))
    assert len(list(Path("made_t2").glob("*_upper.tif"))) == len(list(Path("new_t1").iterdir()))


# A released page is executed separately only if the docs no longer contain all of its examples.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != README and has_examples(page)]
    + [page for page in RELEASED_PAGES if not is_in_docs(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_page_examples_run(page, workspace, training_cache, rng):
    namespace = {"tf": tf, "tfaddle": tfaddle, "tfunc": tfunc}
    if prepare_example := EXAMPLE_SETUP.get(page):
        prepare_example(namespace, rng)
    # The README's test runs these, and no other page reads their output.
    skipped_commands = [
        command for command in list_page_commands(README) if command[1] not in TRAINING_SUBCOMMANDS
    ]
    for block in (block for block in read_blocks(page) if block.is_executable):
        if block.language == "python":
            exec(compile(block.source, page, "exec"), namespace)
        commands = [command for command in list_commands(block) if command not in skipped_commands]
        run_commands(commands, training_cache)

    if page.name == "serving.md":
        expected = tfaddle.Run("runs/liver").model.rate(namespace["images"]).score
        np.testing.assert_allclose(namespace["answer"]["score"], expected, atol=1e-4)
    elif "model" in namespace:
        assert namespace["model"].built
    elif page.parent.name == "tutorials":
        (plot_path,) = Path().glob("*.png")
        with Image.open(plot_path) as plot, Image.open(DOCS / "images" / plot_path) as expected:
            assert plot.size == expected.size


def test_every_command_parses():
    commands = [command for page in PAGES for command in list_page_commands(page)]
    assert len(commands) > 20
    for program, subcommand, *arguments in commands:
        COMMANDS[program].commands[subcommand].make_context(subcommand, arguments)


def test_only_the_listed_blocks_are_not_executed():
    assert [
        (page.relative_to(ROOT).as_posix(), block.parse_only_reason)
        for page in [*PAGES, *RELEASED_PAGES]
        for block in read_blocks(page)
        if not block.is_executable
    ] == PARSE_ONLY_BLOCKS


def test_every_code_block_has_a_tested_language():
    assert {block.language for page in PAGES for block in read_blocks(page)} == {"python", "sh"}


def test_all_released_examples_are_stored():
    assert sum(len(dump_python_examples(page)) for page in RELEASED_PAGES) == 8


def test_every_option_in_the_docs_exists():
    commands = [command for group in COMMANDS.values() for command in group.commands.values()]
    options = {flag for command in commands for option in command.params for flag in option.opts}
    for page in PAGES:
        mentioned = set(re.findall(r"`(--[\w-]+)[` ]", page.read_text("utf-8")))
        assert mentioned <= options | {"--help"}, page


@pytest.mark.parametrize("library", [tfaddle, tfunc], ids=["tfaddle", "tfunc"])
def test_reference_lists_every_command_and_public_name(library):
    program = library.__name__
    assert f":prog_name: {program}\n" in (DOCS / "reference/commands.md").read_text("utf-8")
    text = (DOCS / f"reference/{program}.md").read_text("utf-8")
    names = re.findall(rf"^::: {program}\.(\S+)", text, re.MULTILINE)
    documented = {*names, *(name.split(".")[0] for name in names)}
    assert documented >= {
        *library.__all__,
        *(f"layers.{name}" for name in library.layers.__all__),
        *(f"workflow.{name}" for name in library.workflow.__all__),
    }
    for name in names:
        assert reduce(getattr, name.split("."), library)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_and_anchor_resolves():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "savedmodels/README.md"]:
        text = CODE_BLOCK.sub("", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in list_anchors(target), (page, anchor)
