"""How padless's modules import each other."""

import graphlib
import subprocess
import sys

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions count, since they hide a circle and do not remove it."""
    graph = grimp.build_graph("padless", "padless_foundry", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "padless.cli.evaluate" in imports["padless.cli.host"]  # This one is within a function.
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize("module", ["padless.__main__", "padless_foundry.cli"])
def test_help_imports_nothing_heavy(module):
    heavy = ["composer", "datasets", "llmfoundry", "numpy", "omegaconf", "pydantic", "torch", "transformers"]
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); from {module} import main; main(['--help'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("usage: padless")
