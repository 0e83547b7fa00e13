import shutil
from types import SimpleNamespace

import pytest

import hatch_build
from finitewatch.agent.kernels.stream import library
from tests.rig.commands import invoke


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "no C compiler `no-such-cc`"), ("false", "failed")]
)
def test_without_a_working_compiler_the_build_goes_on_and_check_says_why(
    cuda_headers, tmp_path, monkeypatch, compiler, cause
):
    shutil.copytree(library.LIBRARY.parent, tmp_path / hatch_build.FOLDER)
    monkeypatch.setenv("CC", compiler)
    warnings, build_data = [], {"artifacts": [], "force_include": {}}
    app = SimpleNamespace(display_warning=warnings.append)
    hook = hatch_build.StreamLibraryHook(str(tmp_path), {}, None, None, "dist", "wheel", app)
    hook.initialize("standard", build_data)
    assert build_data == {
        "artifacts": [str(hatch_build.WHY_NOT_BUILT)],
        "force_include": {str(tmp_path / "docs"): "finitewatch/manual"},
    }
    assert cause in warnings[0]

    monkeypatch.setattr(library, "LIBRARY", tmp_path / hatch_build.LIBRARY)
    monkeypatch.setattr(library, "_WHY_NOT_BUILT", tmp_path / hatch_build.WHY_NOT_BUILT)
    result = invoke("check")
    assert result.exit_code == 0
    assert cause in result.stderr
