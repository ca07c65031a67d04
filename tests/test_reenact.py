"""`hoi reenact` from files to a file, and what it says about wrong input."""

import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from hoi_core.media.video import Video
from hoi_jobs.cli import main
from videos import beep_time, numbered, sound_packets, times_of, write_video

GOOD = [
    "in.mp4",
    "product.png",
    "--model",
    "draft",
    "--mask",
    "mask.mp4",
    "--fingers",
    "none.mp4",
    "--out",
    "new/out.mp4",
]
BOXED = [*GOOD[:4], *GOOD[6:]]
STAMPS = [0, 40, 90, 120, 200, 240, 280, 330, 400, 440, 500, 560]


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    monkeypatch.chdir(folder)
    mask = np.zeros((12, 48, 64, 3), np.uint8)
    write_video("none.mp4", mask)
    mask[:, 16:40, 32:48] = 255
    write_video("in.mp4", np.maximum(numbered(12), mask), STAMPS, sound="aac")
    write_video("mask.mp4", mask)
    write_video("short.mp4", mask[:11])
    write_video("narrow.mp4", mask[:, :, :48])
    photo = Image.new("RGBA", (60, 60))
    photo.paste((0, 200, 0, 255), (20, 10, 40, 50))
    photo.save("product.png")
    (folder / "text.mp4").write_text("not a video")
    (folder / "cut.png").write_bytes((folder / "product.png").read_bytes()[:80])


def test_the_result_has_the_sources_size_timestamps_and_sound(folder, capsys):
    assert main(["reenact", *GOOD]) == 0
    out = folder / "new" / "out.mp4"
    assert capsys.readouterr().out == f"{out}\n"
    assert times_of(out) == times_of("in.mp4")
    assert sound_packets(out) == sound_packets("in.mp4")
    frames = np.stack(list(Video(out).frames()))
    assert frames.shape == (12, 48, 64, 3)
    assert np.abs(frames[:, 28, 40].astype(int) - (0, 200, 0)).max() < 12
    with av.open(str(out)) as container:
        assert "draft, no model" in container.metadata["comment"]


def test_sound_can_be_dropped_or_replaced():
    assert main(["reenact", *GOOD, "--audio", "drop"]) == 0
    assert not sound_packets("new/out.mp4")
    write_video("voice.mov", numbered(25), sound="pcm_s16le")
    assert main(["reenact", *GOOD, "--audio", "voice.mov", "--start", "0.04"]) == 0
    assert beep_time("new/out.mp4") == pytest.approx(0.4, abs=0.025)


def replaced(old, new):
    return [new if word == old else word for word in GOOD]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (replaced("in.mp4", "gone.mp4"), "gone.mp4 does not exist"),
        (replaced("product.png", "gone.png"), "gone.png does not exist"),
        (replaced("mask.mp4", "gone"), "gone does not exist"),
        (replaced("in.mp4", "text.mp4"), "text.mp4 is damaged or not in a supported format"),
        (replaced("product.png", "cut.png"), "cut.png is damaged"),
        (replaced("mask.mp4", "short.mp4"), "short.mp4 has 11 frames, but video"),
        (replaced("mask.mp4", "narrow.mp4"), "narrow.mp4 is 48x48, but video"),
        (replaced("mask.mp4", "none.mp4"), "none.mp4 is empty on every frame"),
        (replaced("draft", "drafts"), "drafts is not a bundle"),
        (replaced("new/out.mp4", "in.mp4"), "would overwrite an input"),
        (replaced("new/out.mp4", "new/out.gif"), "ends in .mp4"),
        (replaced("new/out.mp4", "in.mp4/out.mp4"), "is not a writable folder"),
        (replaced("in.mp4", "nowhere://in.mp4"), "cannot open nowhere://in.mp4"),
        ([*BOXED, "--box", "10,10,70,40"], "box 10,10,70,40 reaches outside the 64x48 frame"),
        ([*BOXED, "--box", "-5,10,30,40"], "box -5,10,30,40 reaches outside the 64x48 frame"),
        ([*BOXED, "--box", "30,10,20,40"], "box 30,10,20,40 is empty"),
        ([*BOXED, "--box", "1,2,3"], "--box: needs 4 numbers"),
        ([*BOXED, "--point", "64,3"], "point 64,3 is outside"),
        ([*BOXED, "--point", "3,3", "--at", "9"], "time 9 s is outside"),
        ([*GOOD, "--text", "cup"], "not allowed with argument --mask"),
        ([*GOOD, "--start", "5"], "has no frames from 5 s"),
        ([*GOOD, "--audio", "mask.mp4"], "has no sound"),
        ([*GOOD, "--set", "hole.knid=paper"], "hole.knid: unknown field"),
    ],
)
def test_wrong_input_gets_one_line_status_two_and_no_output(folder, capfd, arguments, cause):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main(["reenact", *arguments]))
    printed = capfd.readouterr()
    assert exit_.value.code == 2
    assert (printed.out, len(printed.err.splitlines())) == ("", 1)
    assert cause in printed.err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_reenact_is_quiet_and_loads_neither_ray_nor_mlflow():
    script = "import sys, hoi_jobs.cli as cli; cli.main(); sys.exit(bool({'ray', 'mlflow'} & sys.modules.keys()))"
    finished = subprocess.run([sys.executable, "-c", script, "reenact", *GOOD], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
