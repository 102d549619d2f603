"""Prints what the Dockerfile installs for VARIANT and EXTRAS. pip itself only warns of an unknown extra."""

import sys
import tomllib
from pathlib import Path

VARIANTS = ("cuda12", "cuda13", "cpu")


def requirement(variant: str, extras: str) -> str:
    if variant not in VARIANTS:
        sys.exit(f"VARIANT is {variant!r}, expected one of {', '.join(VARIANTS)}")
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
    offered = {name: name for name in project["optional-dependencies"] if not name.startswith("cu")}
    if variant != "cpu":
        cublas = variant.replace("cuda", "cublas")
        offered |= {"cublas": cublas, cublas: cublas}
    chosen = [] if variant == "cpu" else [variant]
    for name in extras.lower().replace(",", " ").split():
        if name not in offered:
            sys.exit(f"EXTRAS has {name!r}, and {variant} takes only {', '.join(sorted(offered))}")
        chosen.append(offered[name])
    return f".[{','.join(chosen)}]" if chosen else "."


if __name__ == "__main__":
    print(requirement(*sys.argv[1:]))
