import numpy as np
import pytest

import adcc as ti

pytest.importorskip("PIL")
RED, GREEN, BLUE = np.eye(3)


def points(*rows):
    made = ti.Vector.field(len(rows[0]), float, len(rows))
    made.from_numpy(np.array(rows, np.float32))
    return made


def colour(image, x, y):
    return image[int(x * image.shape[0]), int(y * image.shape[1]), :3]


def test_a_saved_frame_has_its_shapes_as_they_were_when_drawn(tmp_path):
    gui, centres = ti.GUI(res=(80, 40), background_color=0x0000FF), np.array([[0.25, 0.75]])
    gui.circles(centres, radius=4, color=0xFF0000)
    centres[:] = 0.5
    gui.line((0.5, 0.1), (0.9, 0.1), radius=3, color=0x00FF00)
    gui.triangle((0.7, 0.6), (1, 0.6), (0.7, 1), color=0xFFFFFF)
    gui.show(tmp_path / "frame.png")
    saved = ti.tools.imread(tmp_path / "frame.png") / 255
    for at, expected in {(0.25, 0.75): RED, (0.7, 0.1): GREEN, (0.5, 0.5): BLUE, (0.75, 0.7): (1, 1, 1)}.items():
        np.testing.assert_allclose(colour(saved, *at), expected)
    assert (gui.get_image()[..., :3] == BLUE).all()


def test_an_image_is_that_of_the_call():
    gui, pixels = ti.GUI(res=4), ti.field(float, (4, 4))
    pixels[3, 0] = 0.5
    gui.set_image(pixels)
    pixels.fill(1)
    assert gui.get_image()[..., 1].sum() == gui.get_image()[3, 0, 1] == 0.5


def test_frames_that_nobody_reads_are_not_drawn(monkeypatch):
    monkeypatch.setattr("adcc.lang.ui.frames.Painter.__init__", None)
    window = ti.ui.Window("", (64, 64))
    with pytest.warns(ti.AdccWarning, match="headless"):
        while window.running:
            window.get_canvas().circles(points((0.5, 0.5)), 0.1)
            window.show()
    assert window.frame == 5


def test_a_scene_is_seen_through_its_camera():
    window, camera = ti.ui.Window("", (100, 50)), ti.ui.Camera()
    scene = window.get_scene()
    camera.position(0, 0, 2)
    camera.lookat(0, 0, 0)
    camera.fov(90)
    scene.set_camera(camera)
    scene.ambient_light((1, 1, 1))
    scene.particles(points((1, 1, 0), (0, 0, 3)), 0.3, RED)  # the second is behind the camera
    scene.mesh(points((0, 0, -1), (6, 0, -1), (0, 4, -1)), color=GREEN)
    scene.lines(points((-3, -1, 0), (0, -1, 0)), 4, color=BLUE)
    window.get_canvas().scene(scene)
    image, depth = window.get_image_buffer_as_numpy(), window.get_depth_buffer_as_numpy()
    for at, expected in {(0.625, 0.75): RED, (0.8, 0.55): GREEN, (0.3, 0.25): BLUE, (0.45, 0.5): (0, 0, 0)}.items():
        np.testing.assert_allclose(colour(image, *at), expected)
    np.testing.assert_allclose([depth[62, 37], depth[80, 27], depth[45, 25]], [0.1 / 2, 0.1 / 3, 0], atol=2e-4)
