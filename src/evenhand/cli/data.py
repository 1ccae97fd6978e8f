"""`evenhand data`."""

from argparse import ArgumentParser
from collections.abc import Sequence

from evenhand.cli.output import print_line, print_table
from evenhand.datasets.catalog import get_data_directory, load_catalog
from evenhand.errors import InputError


def run_data_command(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    subparsers = parser.add_subparsers(title="commands", dest="action", metavar="list|get", required=True)
    subparsers.add_parser("list", help="Show each data set's licence, authors and number of downloaded files.")
    get_parser = subparsers.add_parser("get", help="Download data sets and verify their checksums, for offline use.")
    get_parser.add_argument("names", nargs="*", metavar="NAME", help="Data sets to download. Default: all.")
    namespace = parser.parse_args(arguments)
    if namespace.action == "list":
        _list_datasets()
    else:
        _download_datasets(namespace.names)
    return 0


def _list_datasets() -> None:
    rows = []
    for name, entry in load_catalog().items():
        downloaded_count = sum(entry.get_path(file_name).exists() for file_name in entry.files)
        status = f"{downloaded_count} of {len(entry.files)}" if entry.files else "apply"
        rows.append((name, status, entry.licence, f"{entry.title}: {entry.citation}"))
    print_table(["Name", "Files", "Licence", "Source"], rows)
    print_line(f"Data directory: {get_data_directory()} (set EVENHAND_DATA to change it)")


def _download_datasets(names: Sequence[str]) -> None:
    catalog = load_catalog()
    for name in names or [name for name, entry in catalog.items() if entry.files]:
        if name not in catalog:
            raise InputError(f"Unknown data set {name!r}. Use one of: {', '.join(catalog)}.")
        if not catalog[name].files:
            raise catalog[name].build_gated_dataset_error(name)
        for file_name in catalog[name].files:
            print_line(str(catalog[name].fetch_file(file_name)))
