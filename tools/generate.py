"""Write the operator reference, type stubs and manifests: `python tools/generate.py [--check]`."""

import argparse
import sys
from pathlib import Path

import reference
import stubs

import ophost
from ophost.registry import ledger

ROOT = Path(__file__).resolve().parents[1]


def generated() -> dict[Path, str]:
    """Each generated file, with the text that the built-in operators call for."""
    with ophost.Host(plugins=["ophost"]) as host:
        if host.failures:
            raise SystemExit("\n".join(map(str, host.failures)))
        described = {name: host.describe(f"ophost:{name}") for name in host.operators()}
        files = {ROOT / "host" / name: text for name, text in stubs.files(described).items()}
        manifests = map(ophost.Manifest, sorted(ledger.declared_by_hook))
        files |= {manifest.path.resolve(): manifest.text() for manifest in manifests}
        return files | {ROOT / "docs" / "operators.md": reference.page(described)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file is stale")
    only_checks = parser.parse_args().check
    stale = {
        path: text
        for path, text in generated().items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }
    for path, text in stale.items():
        if only_checks:
            print(f"{path.relative_to(ROOT)} is stale. Run `python tools/generate.py`.")
        else:
            path.write_text(text, encoding="utf-8")
    return int(only_checks and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
