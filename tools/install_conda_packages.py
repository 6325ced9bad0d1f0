"""Installs packages from conda-forge into a folder. ./dev runs it where there is no micromamba."""

import argparse
import asyncio
import sys

import rattler


async def install(prefix: str, packages: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    parser.add_argument("packages", nargs="+")
    arguments = parser.parse_args()
    try:
        asyncio.run(install(arguments.prefix, arguments.packages))
    except Exception as error:  # rattler's own have no common base
        sys.exit(f"error: cannot install {' '.join(arguments.packages)}: {error}")


if __name__ == "__main__":
    main()
