"""The `hoi` command's options. Each is an argument of the function of that name in `api`, which has its default."""

import argparse
import re
from typing import Any, NoReturn

MODELS = "a bundle, models:/name@alias, pretrained, draft or vace"
STAGES = ("keyframe", "video", "both")


class UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # or `--box -5,0,9,9` would be taken for an option

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")


def _add_held_object(sub: argparse.ArgumentParser) -> None:
    held = sub.add_mutually_exclusive_group()
    held.add_argument("--box", metavar="X0,Y0,X1,Y1", help="around the held object, in pixels")
    held.add_argument("--point", metavar="X,Y", help="on the held object")
    held.add_argument("--mask", metavar="VIDEO_OR_DIR", help="the held object on every frame, white on black")
    held.add_argument("--text", metavar="T", help="names the held object; with none of these four, a detector finds it")
    sub.add_argument("--at", metavar="SECONDS", help="when the box, point or text holds (default: the start)")
    sub.add_argument(
        "--correction",
        dest="corrections",
        action="append",
        metavar='"SECONDS box=... point=X,Y not=X,Y"',
        help="a further prompt where the track goes wrong; repeatable",
    )
    sub.add_argument("--start", metavar="S", help="leave out what comes before")
    sub.add_argument("--end", metavar="S", help="leave out what comes after")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hoi", description="Put another product in the hand. Every path may be an fsspec URL.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, default_recipe: str, caches: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--recipe", help=f"a built-in name or a YAML file (default: {default_recipe})")
        sub.add_argument(
            "--set", dest="overrides", action="append", metavar="A.B=C", help="change a recipe field; repeatable"
        )
        sub.add_argument("--json", action="store_true", help="print the result, or the error, as one line of JSON")
        if caches:
            sub.add_argument("--cache", metavar="URL", help="where tracks are kept and shared")
        return sub

    demo = command("demo", "train both DiTs on rendered clips and show their swaps", "small", caches=True)
    demo.add_argument("--out", metavar="DIR", help="default: demo")
    demo.add_argument("--clips", metavar="N", help="training clips to render (default: 200)")

    reenact = command("reenact", "put a product in the hand in one video", "the bundle's", caches=True)
    reenact.add_argument("video")
    reenact.add_argument("product", help="a photo; without transparency it is cut out by SAM")
    reenact.add_argument("--out", required=True, metavar="FILE.mp4")
    _add_held_object(reenact)
    reenact.add_argument("--scale", metavar="X", help="multiplies the product's sides")
    reenact.add_argument("--rotate", metavar="DEG", help="turns the product clockwise")
    reenact.add_argument("--height-cm", metavar="H", help="the product's real height (default: the old object's area)")
    reenact.add_argument("--object-height-cm", metavar="H", help="the old object's (default: go by the face or hand)")
    reenact.add_argument("--shift", metavar="DX,DY", help="moves the product, in shares of its width and height")
    reenact.add_argument("--keyframe", metavar="IMAGE", help="the finished first frame, from any editor")
    reenact.add_argument("--description", metavar="TEXT", help="of the product, for pretrained's prompts")
    reenact.add_argument("--seed", metavar="N")
    reenact.add_argument("--audio", metavar="keep|drop|FILE")
    reenact.add_argument("--product-box", metavar="X0,Y0,X1,Y1", help="around the product in its photo")
    reenact.add_argument(
        "--fingers", metavar="VIDEO_OR_DIR", help="masks of the hands, which stay in front (default: tracked)"
    )
    reenact.add_argument("--keep", metavar="VIDEO_OR_DIR", help="masks of what must not change, besides faces")
    reenact.add_argument("--overwrite", action="store_true", help="replace --out even if idit-hoi did not make it")

    track = command("track", "write the held object's masks, to check, correct or retouch them", "small", caches=True)
    track.add_argument("video")
    track.add_argument("--out", required=True, metavar="DIR", help="for numbered PNGs, which --mask takes back")
    _add_held_object(track)
    track.add_argument("--hands", action="store_true", help="also write DIR/hands, which --fingers takes back")
    track.add_argument("--overwrite", action="store_true", help="replace masks in DIR even if they were retouched")

    catalog = command("catalog", "put every product in every video; a rerun does what changed", "the bundle's", True)
    catalog.add_argument("videos", help="a folder, a glob or a table")
    catalog.add_argument("products", help="a folder, a glob or a table")
    catalog.add_argument("--out", required=True, metavar="DIR")
    catalog.add_argument("--pairs", metavar="TABLE", help="only these: columns video and product, with their ids")
    catalog.add_argument("--limit", metavar="N", help="render at most N pairs in this run")
    catalog.add_argument("--max-gpu-hours", metavar="H", help="stop the DiTs after this much time")
    catalog.add_argument(
        "--keyframes-only", action="store_true", help="make only the key frames, which a full run reuses"
    )
    catalog.add_argument("--dry-run", action="store_true", help="count the pairs and estimate GPU hours")
    catalog.add_argument("--refresh", choices=("all",), help="also redo the results of another model or recipe")
    catalog.add_argument("--prune", action="store_true", help="delete the results of pairs that are no longer listed")
    catalog.add_argument("--confirm-prune", metavar="N", help="let --prune delete up to N results where it refuses")

    serve = command("serve", "reenact through an HTTP service and its page", "the bundle's", caches=True)
    serve.add_argument("--store", required=True, metavar="URL", help="for uploads, jobs and results")
    serve.add_argument("--host", help="any but loopback needs a token in HOI_TOKEN")
    serve.add_argument("--port", help="default: 8000")
    serve.add_argument("--allow", action="append", metavar="URL", help="a folder whose files jobs may name; repeatable")
    serve.add_argument("--max-upload-mb", metavar="MB", help="default: 2000")
    serve.add_argument("--max-jobs", metavar="N", help="unfinished at once (default: 200)")
    serve.add_argument("--keep-hours", metavar="H", help="until a result expires (default: 168)")
    for sub in (reenact, catalog, serve):
        sub.add_argument("--model", required=True, help=MODELS)

    evaluate = command("evaluate", "score a renderer, or any method's videos", "the bundle's", caches=True)
    evaluate.add_argument("clips", help="a folder, a glob or a table of videos")
    scored = evaluate.add_mutually_exclusive_group(required=True)
    scored.add_argument("--model", help=MODELS)
    scored.add_argument("--results", metavar="DIR", help="videos named CLIP.mp4 (self) and CLIP/PRODUCT.mp4 (cross)")
    evaluate.add_argument("--out", required=True, metavar="DIR")
    evaluate.add_argument("--products", help="a folder, a glob or a table of photos, for cross-reenactment")
    evaluate.add_argument("--pairs", metavar="TABLE", help="only these: columns video, product and optionally truth")
    evaluate.add_argument("--task", choices=("self", "cross"), help="only this one (default: all that can be done)")
    evaluate.add_argument("--true-keyframe", action="store_true", help="give each model the true first frame")
    evaluate.add_argument("--frames", metavar="N|all", help="of each clip (default: 81)")
    evaluate.add_argument(
        "--baseline", metavar="M", help="a model or a folder of videos; fails if clearly worse than it"
    )
    evaluate.add_argument(
        "--baseline-set",
        dest="baseline_overrides",
        action="append",
        metavar="A.B=C",
        help="change a field of the baseline's recipe",
    )

    prepare = command("prepare", "turn recordings into a training set", "small", caches=True)
    prepare.add_argument("clips", help="a folder, a glob or a table of videos")
    prepare.add_argument("--out", required=True, metavar="DATASET")

    train = command("train", "train the DiTs, or resume their training", "the dataset's")
    train.add_argument("dataset")
    train.add_argument("--out", required=True, metavar="RUN")
    train.add_argument("--stage", choices=STAGES, help="both also exports RUN/bundle")
    train.add_argument("--init", metavar="BUNDLE", help="start from these weights")

    export = command("export", "join two checkpoints into a bundle", "the checkpoints'")
    export.add_argument("--video", required=True, metavar="CHECKPOINT", help="or a run, for its latest")
    export.add_argument("--keyframe", metavar="CHECKPOINT", help="likewise (default: klein's key frames, as published)")
    export.add_argument("--out", required=True, metavar="BUNDLE")
    for sub in (train, export):
        sub.add_argument(
            "--register", metavar="NAME[@ALIAS]", help="add the bundle to MLflow's registry (alias: candidate)"
        )

    plan = command("plan", "memory, sizes and hours of a training run, without a GPU", "the dataset's, else wan14b")
    plan.add_argument("dataset", nargs="?", help="a prepared dataset, for its real buckets and size")
    plan.add_argument("--stage", choices=STAGES)
    plan.add_argument("--pairs", metavar="N", help="without a dataset (default: 38000)")
    plan.add_argument("--mfu", help="assumed share of the GPUs' peak (default: 0.3)")

    doctor = command(
        "doctor", "check GPUs, versions, storage, MLflow and models on every node", "wan14b on a cluster, else small"
    )
    doctor.add_argument("--model", help=f"also render a swap and score it: {MODELS}")
    doctor.add_argument(
        "--storage", action="append", metavar="URL", help="a folder that jobs will write to; repeatable"
    )
    return parser
