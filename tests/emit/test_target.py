import pytest

from adcc.compiler import toolchain
from adcc.emit.llvm import target
from adcc.emit.llvm.target import host_target, named_target

ADD = "define <16 x float> @twice(<16 x float> %x) {\n %y = fadd <16 x float> %x, %x\n ret <16 x float> %y\n}"


@pytest.mark.parametrize("cpu", [cpu for cpus in target._CPUS.values() for cpu in cpus])
def test_llvm_agrees_with_the_table(cpu, capfd):
    chosen = named_target(cpu)
    code = toolchain.assembly(ADD, chosen)
    assert capfd.readouterr().err == ""
    assert ("zmm" in code) == (chosen.vector_bits == 512)
    assert ("ymm" in code) == (chosen.vector_bits == 256 or cpu.endswith("bridge"))  # AVX lacks wide integers.
    assert ("fadd" in code) == (chosen.architecture == "aarch64")


@pytest.mark.parametrize(
    ("cpu", "triple", "message"),
    [
        ("pentium9", None, "unknown CPU 'pentium9'.*choose one of"),
        ("haswell", "aarch64-unknown-linux-gnu", "unknown CPU 'haswell'.*neoverse-n1"),
        ("generic", "vax-dec-vms", "unknown architecture"),
    ],
)
def test_unknown_names(cpu, triple, message):
    with pytest.raises(ValueError, match=message):
        named_target(cpu, triple)


def test_the_environment_chooses_a_lesser_cpu(monkeypatch):
    own, foreign = ("x86-64", "generic") if host_target().architecture == "x86_64" else ("generic", "x86-64")
    monkeypatch.setenv("ADCC_CPU", own)
    assert host_target.__wrapped__() == named_target(own)
    monkeypatch.setenv("ADCC_CPU", foreign)
    with pytest.raises(ValueError, match="cannot run"):
        host_target.__wrapped__()
