"""Edits checkpoints and makes their checksums right again, so that a bad file gets as far as its parser."""

import json

import xxhash


def seal(folder, text):
    """Make `text`, a JSON object, the manifest."""
    covered = text[1:]
    (folder / "manifest.json").write_bytes(b'{"xxh3":"%s",' % xxhash.xxh3_64_hexdigest(covered).encode() + covered)


def manifest_of(folder):
    fields = json.loads((folder / "manifest.json").read_bytes())
    del fields["xxh3"]
    return fields


def edit_manifest(folder, change):
    change(fields := manifest_of(folder))
    seal(folder, json.dumps(fields).encode())


def replace_file(folder, name, head, data=b"", tail=b""):
    """Give a listed file new contents. The manifest's checksum covers the head and the tail."""
    (folder / name).write_bytes(head + data + tail)
    sizes = {"size": len(head + data + tail), "head": len(head), "tail": len(tail)}

    def change(fields):
        (entry,) = (file for file in fields["files"] if file["name"] == name)
        entry.update(sizes, checksum=xxhash.xxh3_64_hexdigest(head + tail))

    edit_manifest(folder, change)


def with_length(header):
    return len(header).to_bytes(8, "little") + header
