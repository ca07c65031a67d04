"""The `hoi` command's arguments and exit status. Nothing heavy is imported until they have parsed."""

import argparse
import logging
import math
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

DONE, FAILED, WRONG_INPUT, SOME_ITEMS_FAILED, INTERRUPTED = 0, 1, 2, 3, 130
MODELS = "a bundle, models:/name@alias, draft or vace"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # or `--box -5,0,9,9` would be taken for an option

    def error(self, message: str) -> NoReturn:
        self.exit(WRONG_INPUT, f"{self.prog}: {message}\n")


def _number(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and least <= value <= most):
            raise argparse.ArgumentTypeError(f"{text} is not a number from {least:g} to {most:g}")
        return value

    return number


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def _frames(text: str) -> int | None:
    return None if text == "all" else _count(text)


def _coordinates(count: int) -> Callable[[str], tuple[float, ...]]:
    def coordinates(text: str) -> tuple[float, ...]:
        values = tuple(map(_number(), text.split(",")))
        if len(values) != count:
            raise argparse.ArgumentTypeError(f"{text} is not {count} numbers with commas between them")
        return values

    return coordinates


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hoi", description="Put another product in the hand. Every path may be an fsspec URL.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, default_recipe: str | None, caches: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if default_recipe:
            sub.add_argument("--recipe", help=f"a built-in name or a YAML file (default: {default_recipe})")
            sub.add_argument(
                "--set", action="append", default=[], metavar="A.B=C", help="change a recipe field; repeatable"
            )
        if caches:
            sub.add_argument("--cache", metavar="URL", help="where tracks are kept and shared")
        return sub

    demo = command("demo", "train both DiTs on rendered clips and show their swaps", "small", caches=True)
    demo.add_argument("--out", default="demo", metavar="DIR", help="default: demo")
    demo.add_argument("--clips", type=int, default=300, metavar="N", help="training clips to render (default: 300)")

    reenact = command("reenact", "put a product in the hand in one video", "the bundle's", caches=True)
    reenact.add_argument("video")
    reenact.add_argument("product", help="a photo; without transparency it is cut out by SAM")
    reenact.add_argument("--out", required=True, metavar="FILE.mp4")
    held = reenact.add_mutually_exclusive_group()
    held.add_argument("--box", type=_coordinates(4), metavar="X0,Y0,X1,Y1", help="around the held object, in pixels")
    held.add_argument("--point", type=_coordinates(2), metavar="X,Y", help="on the held object")
    held.add_argument("--mask", metavar="VIDEO_OR_DIR", help="the held object on every frame, white on black")
    held.add_argument("--text", metavar="T", help="names the held object; with none of these four, a detector finds it")
    reenact.add_argument(
        "--at", type=_number(0), metavar="SECONDS", help="when the box, point or text holds (default: the start)"
    )
    reenact.add_argument("--start", type=_number(0), default=0.0, metavar="S", help="leave out what comes before")
    reenact.add_argument("--end", type=_number(0), metavar="S", help="leave out what comes after")
    reenact.add_argument(
        "--scale", type=_number(0.05, 20), default=1.0, metavar="X", help="multiplies the product's sides"
    )
    reenact.add_argument("--rotate", type=_number(), default=0.0, metavar="DEG", help="turns the product clockwise")
    reenact.add_argument("--seed", type=int, default=0, metavar="N")
    reenact.add_argument("--audio", default="keep", metavar="keep|drop|FILE")
    reenact.add_argument(
        "--product-box", type=_coordinates(4), metavar="X0,Y0,X1,Y1", help="around the product in its photo"
    )
    reenact.add_argument(
        "--fingers", metavar="VIDEO_OR_DIR", help="for draft: masks of what stays in front (default: SAM)"
    )
    reenact.add_argument("--keep", metavar="VIDEO_OR_DIR", help="masks of what must not change, besides faces")

    catalog = command("catalog", "put every product in every video; a rerun does what changed", "the bundle's", True)
    catalog.add_argument("videos", help="a folder, a glob or a table")
    catalog.add_argument("products", help="a folder, a glob or a table")
    catalog.add_argument("--out", required=True, metavar="DIR")
    catalog.add_argument("--pairs", metavar="TABLE", help="only these: columns video and product, with their ids")
    catalog.add_argument("--limit", type=_count, metavar="N", help="render at most N pairs in this run")
    catalog.add_argument("--max-gpu-hours", type=_number(1e-9), metavar="H", help="stop the DiTs after this much time")
    catalog.add_argument("--dry-run", action="store_true", help="count the pairs and estimate GPU hours")
    catalog.add_argument("--refresh", choices=("all",), help="also redo the results of another model or recipe")
    catalog.add_argument("--prune", action="store_true", help="delete the results of pairs that are no longer listed")

    serve = command("serve", "reenact through an HTTP service and its page", "the bundle's", caches=True)
    serve.add_argument("--store", required=True, metavar="URL", help="for uploads, jobs and results")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token in HOI_TOKEN")
    serve.add_argument("--port", type=_count, default=8000, help="default: 8000")
    serve.add_argument(
        "--allow", action="append", default=[], metavar="URL", help="a folder whose files jobs may name; repeatable"
    )
    serve.add_argument("--max-upload-mb", type=_number(0.001), default=2000, metavar="MB", help="default: 2000")
    serve.add_argument("--max-jobs", type=_count, default=200, metavar="N", help="unfinished at once (default: 200)")
    serve.add_argument(
        "--keep-hours", type=_number(1e-6, 1e6), default=168, metavar="H", help="until a result expires (default: 168)"
    )
    for sub in (reenact, catalog, serve):
        sub.add_argument("--model", required=True, help=MODELS)

    evaluate = command("evaluate", "score a renderer, or any method's videos", "the bundle's", caches=True)
    evaluate.add_argument("clips", help="a folder, a glob or a table of videos")
    judged = evaluate.add_mutually_exclusive_group(required=True)
    judged.add_argument("--model", help=MODELS)
    judged.add_argument("--results", metavar="DIR", help="videos named CLIP.mp4 (self) and CLIP/PRODUCT.mp4 (cross)")
    evaluate.add_argument("--out", required=True, metavar="DIR")
    evaluate.add_argument("--products", help="a folder, a glob or a table of photos, for cross-reenactment")
    evaluate.add_argument("--pairs", metavar="TABLE", help="only these: columns video, product and optionally truth")
    evaluate.add_argument("--task", choices=("self", "cross"), help="only this one (default: all that can be done)")
    evaluate.add_argument("--frames", type=_frames, default=81, metavar="N|all", help="of each clip (default: 81)")
    evaluate.add_argument(
        "--baseline", metavar="M", help="a model or a folder of videos; fails if clearly worse than it"
    )
    evaluate.add_argument(
        "--baseline-set", action="append", default=[], metavar="A.B=C", help="change a field of the baseline's recipe"
    )

    prepare = command("prepare", "turn recordings into a training set", "small", caches=True)
    prepare.add_argument("clips", help="a folder, a glob or a table of videos")
    prepare.add_argument("--out", required=True, metavar="DATASET")

    train = command("train", "train the DiTs, or resume their training", "the dataset's")
    train.add_argument("dataset")
    train.add_argument("--out", required=True, metavar="RUN")
    train.add_argument(
        "--stage", choices=("keyframe", "video", "both"), default="both", help="both also exports RUN/bundle"
    )
    train.add_argument("--init", metavar="BUNDLE", help="start from these weights")

    export = command("export", "join two checkpoints into a bundle", "the checkpoints'")
    for stage in ("keyframe", "video"):
        export.add_argument(f"--{stage}", required=True, metavar="CHECKPOINT", help="or a run, for its latest")
    export.add_argument("--out", required=True, metavar="BUNDLE")
    for sub in (train, export):
        sub.add_argument(
            "--register", metavar="NAME[@ALIAS]", help="add the bundle to MLflow's registry (alias: candidate)"
        )

    plan = command("plan", "memory, sizes and hours of a training run, without a GPU", "the dataset's, else wan14b")
    plan.add_argument("dataset", nargs="?", help="a prepared dataset, for its real buckets and size")
    plan.add_argument("--stage", choices=("keyframe", "video", "both"), default="both")
    plan.add_argument("--pairs", type=int, default=38_000, metavar="N", help="without a dataset (default: 38000)")
    plan.add_argument(
        "--mfu", type=_number(0.01, 1), default=0.3, help="assumed share of the GPUs' peak (default: 0.3)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    from hoi_core.errors import InputError, RunFailed, is_systemic
    from hoi_jobs import commands

    handler = logging.StreamHandler()
    loggers = [logging.getLogger(package) for package in ("hoi_core", "hoi_pipelines", "hoi_jobs")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
    try:
        status: int = getattr(commands, arguments.command)(arguments)
    except Exception as error:
        if not (isinstance(error, InputError | RunFailed | FloatingPointError) or is_systemic(error)):
            raise
        is_input = isinstance(error, InputError)
        print(f"hoi {arguments.command}: {' '.join(str(error).splitlines()) if is_input else error}", file=sys.stderr)
        return WRONG_INPUT if is_input else FAILED
    except KeyboardInterrupt:
        print(f"hoi {arguments.command}: interrupted; run it again to resume", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, on_term)
        for logger in loggers:
            logger.removeHandler(handler)
    return status
