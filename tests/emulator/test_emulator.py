"""The emulator itself, on kernels that are written by hand."""

import re

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

import edcap_dist as ed
from tests.emulator.module import Fault, Module
from tests.emulator.translation import UnknownInstruction
from tests.lowering.cell_by_cell import GRID, X, Y

pytestmark = pytest.mark.usefixtures("emulator")
NAN, MINUS_TWO, TWO_AND_A_HALF = "0f7FC00000", "0fC0000000", "0f40200000"


def module(body):
    """A kernel that has its argument in %rd0, and 16 bytes of stack at %SPL."""
    return Module(f"""
        .visible .entry probe(.param .u64 probe_param_0) {{
            .local .align 16 .b8 __local_depot0[16];
            .reg .b64 %SPL; .reg .pred %p<2>; .reg .b16 %rs<2>; .reg .b32 %r<4>; .reg .b64 %rd<4>;
            mov.b64 %SPL, __local_depot0;
            ld.param.b64 %rd0, [probe_param_0];
            {body}
            ret;
        }}""")


def run(device, body, words, threads=1):
    """The 32-bit words that the kernel leaves, of those that it was given."""
    array = device.upload(np.array(words, np.int32))
    module(body).launch(1, threads, [device.address(array)])
    return device.to_host(array).tolist()


def test_the_first_and_last_bytes_of_an_array_and_of_the_stack_are_in_bounds(emulator):
    body = """ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd0];
        st.local.v4.b32 [%SPL], {%r3, %r2, %r1, %r0};
        ld.local.b32 %r0, [%SPL+12]; st.global.b32 [%rd0+12], %r0;"""
    assert run(emulator.device, body, [1, 2, 3, 4]) == [1, 2, 3, 1]


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        ("ld.global.b32 %r0, [%rd0+20]", "out of bounds"),
        ("ld.global.nc.b32 %r0, [%rd0+-4]", "out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%rd0+16]", "out of bounds"),
        ("st.global.b8 [%rd0+20], 1", "out of bounds"),
        ("atom.global.add.u64 %rd1, [%rd0+16], 1", "out of bounds"),
        ("ld.local.b32 %r0, [%SPL+16]", "out of bounds"),
        ("ld.b32 %r0, [%rd3]", "out of bounds"),
        ("ld.global.b32 %r0, [%rd0+2]", "misaligned"),
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd0+4]", "misaligned"),
        ("div.u32 %r0, 1, 0", "division by zero"),
    ],
)
def test_a_fault_names_its_instruction(emulator, instruction, fault):
    with pytest.raises(Fault) as caught:
        run(emulator.device, f"{instruction};", [0] * 5)
    assert str(caught.value) == f"probe: {fault} at `{instruction}`"


def test_a_kernel_reaches_no_memory_that_is_freed_or_on_the_host(emulator):
    device, on_host = emulator.device, np.zeros(4, np.int32)
    for address in (device.address(device.zeros(4, "int32")), on_host.ctypes.data, 0):
        with pytest.raises(Fault, match="out of bounds"):
            module("ld.global.b32 %r0, [%rd0];").launch(1, 1, [address])


def test_numpy_reaches_no_memory_on_the_device(emulator):
    with pytest.raises(TypeError, match="copied to the host"):
        np.asarray(emulator.device.zeros(4, "int32")[1:] + 1)


@pytest.mark.parametrize(
    "instruction",
    ["sin.approx.f32 %r0, %r1", "add.f32 %r0, %r1, %r2", "ld.shared.b32 %r0, [%rd0]", ".shared .b8 tile[4]"],
)
def test_an_unknown_instruction_is_an_error_even_where_no_thread_goes(instruction):
    with pytest.raises(UnknownInstruction, match=instruction.split()[0]):
        module(f"ret; {instruction};")


def test_fresh_memory_and_registers_hold_garbage(emulator):
    body = "ld.local.b32 %r0, [%SPL]; st.global.v2.b32 [%rd0], {%r0, %r1};"
    assert all(run(emulator.device, body, [0, 0])) and emulator.device.empty(9, "uint8").all()


def test_each_thread_runs_once_and_out_of_order(emulator):
    body = """atom.global.add.u64 %rd1, [%rd0], 4;
        add.s64 %rd1, %rd1, %rd0; mov.u32 %r0, %tid.x; st.global.b32 [%rd1+8], %r0;"""
    order = run(emulator.device, body, [0] * 34, threads=32)[2:]
    assert order != sorted(order) == list(range(32))


def test_instructions_follow_ptx_where_c_would_differ(emulator):
    results = {
        "shl.b32 %r0, 1, 32": 0,
        "shr.u32 %r0, -1, 40": 0,
        "shr.s32 %r0, -8, 40": -1,
        "mul.hi.u32 %r0, -1, -1": -2,
        "mul.wide.s32 %rd1, -3, 1073741824; mov.b64 {_, %r0}, %rd1": -1,
        "mul.wide.u32 %rd1, -3, 1073741824; mov.b64 {_, %r0}, %rd1": (1 << 30) - 1,
        "bfe.u32 %r0, 0xABCD, 4, 8": 0xBC,
        "prmt.b32 %r0, 0x03028100, 0x07060504, 0x4917U": 0x04FF8107,
        "st.local.b8 [%SPL], 255; ld.local.s8 %r0, [%SPL]": -1,
        "st.local.b8 [%SPL], 255; ld.local.b8 %r0, [%SPL]": 255,
        "cvt.rzi.s32.f32 %r0, 0f7F800000": (1 << 31) - 1,
        f"cvt.rzi.s32.f32 %r0, {NAN}": 0,
        f"cvt.rzi.u32.f32 %r0, {MINUS_TWO}": 0,
        f"neg.f32 %r1, {TWO_AND_A_HALF}; cvt.rmi.s32.f32 %r0, %r1": -3,
        f"max.f32 %r1, {MINUS_TWO}, {NAN}; cvt.rzi.s32.f32 %r0, %r1": -2,
        f"setp.ne.f32 %p0, {NAN}, {MINUS_TWO}; selp.b32 %r0, 1, 0, %p0": 0,
        f"setp.geu.f32 %p0, {NAN}, {MINUS_TWO}; mov.b32 %r0, 1; @!%p0 mov.b32 %r0, 0": 1,
        # The nearest float to 1 / 2.5 ends in D.
        f"rcp.approx.ftz.f32 %r0, {TWO_AND_A_HALF}": 0x3ECCCCCC,
        "sqrt.approx.ftz.f32 %r0, 0f00000001": 0,
    }
    body = "".join(f"{each}; st.global.b32 [%rd0+{4 * n}], %r0;" for n, each in enumerate(results))
    assert dict(zip(results, run(emulator.device, body, [7] * len(results)), strict=True)) == results


def test_a_stray_read_in_a_real_kernel_ends_the_scan(emulator):
    model = RidgeClassifier().fit(X, Y)
    assert ed.scan(model, grid=GRID, device="cuda").engine == "compiled (cuda)"
    emulator.patch_ptx("label_cells", lambda ptx: re.sub(r"(ld\.global.*)\];", r"\1+1048576];", ptx))
    with pytest.raises(Fault, match="label_cells: out of bounds"):
        ed.scan(model, grid=GRID, device="cuda")
