"""What a user's type checker sees of padless."""

import ast
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import padless
from padless.config.arguments import DPOArguments, GenerationEvalArguments, LoaderArguments
from padless.config.evaluation import EvaluationKeys
from padless.config.loader import LoaderKeys
from padless.config.model import DPOKeys

ROOT = Path(__file__).parent.parent

RIGHT = """
steps = padless.Steps("finetuning", tokenizer, {"path": "a.jsonl"}, global_batch_size=8, num_workers=2)
for step in steps:
    assert_type(step, padless.Step)
    assert_type(step.targets, int)
padless.GenerationEval(dataset={"path": "a.jsonl"}, metrics=["loss"], max_new_tokens=8)
"""
# Each mistake, with the one error that mypy must report for it.
MISTAKES = {
    "wrong_type": (
        'padless.Steps("text", tokenizer, {}, global_batch_size="8")',
        'Argument "global_batch_size" to "Steps" has incompatible type "str"',
    ),
    "wrong_type_of_a_loader_key": (
        'padless.Steps("text", tokenizer, {}, global_batch_size=8, num_workers="2")',
        'Argument "num_workers" to "Steps" has incompatible type "str"',
    ),
    "misspelt_keyword": (
        'padless.Steps("text", tokenizer, {}, global_batch_size=8, num_wrokers=2)',
        'Unexpected keyword argument "num_wrokers"',
    ),
    "misspelt_keyword_of_a_callback": (
        "padless.GenerationEval(max_new_token=8)",
        'Unexpected keyword argument "max_new_token"',
    ),
    "misspelt_name": ("padless.Stepz", 'Module has no attribute "Stepz"'),
}
PREAMBLE = """
from typing import Any
from typing_extensions import assert_type
import padless
tokenizer: Any
"""


@pytest.mark.parametrize(
    ("arguments", "keys", "positional"),
    [
        (LoaderArguments, LoaderKeys, {"dataset"}),
        (DPOArguments, DPOKeys, set()),
        (GenerationEvalArguments, EvaluationKeys, set()),
    ],
)
def test_keyword_arguments_are_the_keys_that_are_checked_at_run_time(arguments, keys, positional):
    assert arguments.__annotations__.keys() == keys.model_fields.keys() - positional
    assert not arguments.__required_keys__


def test_a_type_checker_sees_each_public_name_where_it_is_imported_from():
    statements = ast.walk(ast.parse(Path(padless.__file__).read_text()))
    imports = [statement for statement in statements if isinstance(statement, ast.ImportFrom)]
    exported = {alias.asname: statement.module for statement in imports for alias in statement.names if alias.asname}
    assert exported == padless._MODULES
    assert sorted(padless.__all__) == sorted(exported)


def build_wheel(project, folder):
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_for_foundry_says_that_both_its_packages_have_types(tmp_path):
    with zipfile.ZipFile(build_wheel(ROOT, tmp_path)) as wheel:
        assert {"padless/py.typed", "padless_foundry/py.typed"} <= set(wheel.namelist())


@pytest.fixture(scope="module")
def mypy_errors(tmp_path_factory):
    """mypy's errors by script, in an environment that holds only the wheel of padless-core.

    No other copy of padless can be found there, and no large library has to be read.
    """
    folder = tmp_path_factory.mktemp("types")
    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    with zipfile.ZipFile(build_wheel(ROOT / "plugin", folder)) as wheel:
        wheel.extractall(sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment)}))

    scripts = {"right": RIGHT, **{name: code for name, (code, _) in MISTAKES.items()}}
    for name, code in scripts.items():
        (folder / f"{name}.py").write_text(PREAMBLE + code)
    command = [sys.executable, "-m", "mypy", "--config-file=", "--python-executable", environment / "bin" / "python"]
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    files = [f"{name}.py" for name in scripts]
    process = subprocess.run([*command, *files], cwd=folder, env=variables, capture_output=True, text=True)
    assert f"checked {len(scripts)} source files" in process.stdout, process.stdout + process.stderr
    errors = [line for line in process.stdout.splitlines() if ": error: " in line]
    return {name: [error for error in errors if error.startswith(f"{name}.py:")] for name in scripts}


def test_mypy_passes_a_right_script(mypy_errors):
    assert mypy_errors["right"] == []


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mypy_fails_a_script_with_a_mistake(mypy_errors, mistake):
    _, message = MISTAKES[mistake]
    assert len(mypy_errors[mistake]) == 1
    assert message in mypy_errors[mistake][0]
