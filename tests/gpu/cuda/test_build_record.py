import pytest

from nybble.gpu.cuda import compiler
from nybble.gpu.cuda.compiler import Source
from support.build_record import BuildRecord


def test_only_a_case_that_passed_with_the_same_inputs_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", tmp_path)
    (path := tmp_path / "record.json").write_text("{}")
    (header := tmp_path / "a.cuh").write_text("// one")
    source = Source("a.cu", (("N", 1),), '#include "a.cuh"')

    def runs(mode="use", arch=90, sources=(source,), limit=99):
        try:
            with BuildRecord(mode, path).case("case", arch, sources, limit):
                return True
        except pytest.skip.Exception:
            return False

    with pytest.raises(AssertionError), BuildRecord("write", path).case("case", 90, [source], 99):
        raise AssertionError
    assert runs() and runs("write") and not runs()
    assert runs(None) and runs(arch=80) and runs(limit=98)
    assert runs(sources=[Source("a.cu", (("N", 2),), source.text)]) and runs(sources=[source, source])
    header.write_text("// two")
    assert runs()
