"""The headless GUI, the profiler, the file writers, and what is out of scope."""

import struct
import warnings
import zlib

import numpy as np
import pytest

import adcc as ti


@pytest.fixture
def gui():
    with warnings.catch_warnings(action="ignore"):
        yield ti.GUI("test", (4, 3), background_color=0xFF0000)


def test_only_what_the_missing_display_changes_draws_a_warning():
    with pytest.warns(ti.AdccWarning, match="no display") as caught:
        ti.GUI().show()
        for _ in range(2):
            ti.tools.imshow(np.ones((2, 2)))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "is_over",
    [
        lambda gui: not gui.running,
        lambda gui: gui.get_event(ti.GUI.ESCAPE, ti.GUI.EXIT),
        lambda gui: gui.get_event(ti.GUI.EXIT),
        lambda gui: gui.get_event((gui.PRESS, ti.ui.ESCAPE)) and gui.event.key == "Escape",
        lambda gui: any(event.key == gui.ESCAPE for event in list(gui.get_events(gui.PRESS))),
        lambda gui: gui.has_key_event() and gui.get_key_event().type == gui.PRESS,
        lambda gui: gui.is_pressed("a", gui.ESCAPE),
    ],
)
def test_every_usual_loop_ends_after_five_frames(gui, is_over):
    while not is_over(gui) and gui.frame < 100:
        assert not gui.get_event(gui.RELEASE, "a") and not gui.is_pressed(gui.LMB)
        gui.circles(np.zeros((1, 2)), radius=2)
        gui.show()
    assert gui.frame == 5


def test_a_loop_that_shows_no_frame_ends_too(gui):
    assert any(not gui.running for _ in range(100_000))


def test_widgets_closing_and_colours(gui):
    slider = gui.slider("size", 2, 9)
    assert slider.value == 2 and gui.button("go", "Go") == "Go"
    assert gui.get_image().shape == (4, 3, 4) and gui.get_image()[0, 0].tolist() == [1, 0, 0, 1]
    gui.running = False
    assert not gui.running
    assert ti.rgb_to_hex((0.5, 0.2, 1.3)) == 0x7F33FF and ti.hex_to_rgb(0xFF3300) == (1, 0.2, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda: ti.simt.block.sync(),
        lambda: ti.graph.Arg(ti.graph.ArgKind.NDARRAY, "x"),
        lambda: ti.aot.Module(),
        lambda: ti.Texture(ti.Format.r32f, (1, 1)),
        lambda: ti.types.quant.int(5),
        lambda: ti.types.rw_texture(2),
        lambda: ti.Mesh.TetMesh(),
    ],
)
def test_what_is_out_of_scope_says_so_at_the_users_line(use):
    with pytest.raises(ti.AdccError, match="out of adcc's scope") as caught:
        use()
    assert caught.value.diagnostic.span[:2] == (__file__, use.__code__.co_firstlineno)


def test_it_says_so_in_kernels_too():
    @ti.kernel
    def run():
        ti.simt.warp.all_nonzero(1, 1)

    with pytest.raises(ti.CompileError, match=r"`ti\.simt\.warp\.all_nonzero` is not available"):
        run()


def test_the_profiler_counts_launches(capsys):
    @ti.kernel
    def work(n: int):
        pass

    ti.init(kernel_profiler=True)
    for n in range(3):
        work(n)
    summary = ti.profiler.query_kernel_profiler_info("work")
    assert summary.counter == 3 and summary.min <= summary.avg <= summary.max
    assert ti.profiler.get_kernel_profiler_total_time() == pytest.approx(3 * summary.avg / 1e3)
    ti.profiler.print_kernel_profiler_info()
    assert capsys.readouterr().out.splitlines()[1].split()[1::4] == ["3", "work"]
    ti.init()
    work(0)
    with pytest.warns(ti.AdccWarning, match="kernel_profiler=True"):
        assert ti.profiler.query_kernel_profiler_info("work").counter == 0


def test_configuration_and_logging():
    ti.init(default_fp=ti.f64)
    assert ti.lang.impl.current_cfg().default_fp is ti.f64 and ti.cfg.arch == ti.cpu
    assert ti.lang.util.to_numpy_type(float) is np.float64
    assert ti.is_logging_effective(ti.WARN) and not ti.is_logging_effective(ti.DEBUG)


def test_frames_are_png_files_with_y_upward(tmp_path):
    video = ti.tools.VideoManager(tmp_path)
    video.write_frames([np.zeros((1, 1)), np.array([[0, 0.2], [2, -1], [np.nan, 1]])])
    data = (tmp_path / "frames" / "000001.png").read_bytes()
    assert struct.unpack(">2I", data[16:24]) == (3, 2)
    assert list(zlib.decompress(data[41:])) == [0, 51, 0, 255, 0, 0, 255, 0]
    with pytest.raises(ti.AdccError, match="cannot write"):
        ti.tools.imwrite(np.zeros((1, 1)), tmp_path / "missing" / "a.png")


@pytest.mark.parametrize("suffix", ["png", "bmp"])
def test_images_read_back(tmp_path, suffix):
    pytest.importorskip("PIL")
    image = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    ti.tools.imwrite(image, tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(ti.tools.imread(tmp_path / f"a.{suffix}"), image)
    np.testing.assert_array_equal(ti.tools.imresize(image, 2, 4), image[::2].repeat(2, 1))


def test_ply_files(tmp_path):
    writer = ti.tools.PLYWriter(3, 1)
    with pytest.raises(ti.AdccError, match="incomplete"):
        writer.export(tmp_path / "a.ply")
    writer.add_vertex_pos([0, 1, 0], [0, 0, 1], [0.5, 0.5, 0.5])
    writer.add_faces([2, 1, 0])
    writer.export_frame_ascii(7, tmp_path / "a.ply")
    writer.export(tmp_path / "b.ply")
    header, body = (tmp_path / "a_000007.ply").read_text().split("end_header\n")
    assert "element vertex 3\nproperty float x\n" in header
    assert body == "0.0 0.0 0.5\n1.0 0.0 0.5\n0.0 1.0 0.5\n3 2 1 0\n"
    binary = (tmp_path / "b.ply").read_bytes().split(b"end_header\n")[1]
    assert struct.unpack("<9fB3i", binary) == tuple(map(float, body.split()))


def test_without_a_fallback_a_missing_arch_is_an_error():
    with pytest.raises(ti.AdccError, match="dx12"):
        ti.init(arch=ti.dx12, enable_fallback=False)


def test_every_kind_of_field_is_a_field():
    particles = ti.types.struct(mass=float, v=ti.math.vec2).field(shape=3)
    vectors = ti.Vector.field(2, float, 3)
    kinds = [ti.field(float, 3), vectors, vectors.get_scalar_field(0), particles, particles.mass]
    assert all(isinstance(kind, ti.Field) for kind in kinds)
    assert not isinstance(ti.ndarray(float, 3), ti.Field)
