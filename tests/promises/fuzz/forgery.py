"""Edits checkpoints and makes their checksums right again, so that a bad file gets as far as its parser."""

import json

import xxhash


def sealed(text):
    """A JSON object, with its checksum as its first field."""
    covered = text[1:]
    return b'{"xxh3":"%s",' % xxhash.xxh3_64_hexdigest(covered).encode() + covered


def seal(folder, text):
    """Make `text`, a JSON object, the manifest."""
    (folder / "manifest.json").write_bytes(sealed(text))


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


def entries_of(folder):
    """The bytes of each entry in a checkpoint's only file."""
    (file,) = manifest_of(folder)["files"]
    whole = (folder / file["name"]).read_bytes()
    header, data = json.loads(whole[8 : file["head"]]), whole[file["head"] :]
    del header["__metadata__"], header["checksums"]
    return {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}


def replace_entries(folder, entries):
    """Give a checkpoint's only file these entries, each as one block of bytes."""
    (file,) = manifest_of(folder)["files"]
    header, end = {}, 0
    for name, data in entries.items():
        header[name] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [end, end := end + len(data)]}
    table = b"".join(xxhash.xxh3_64_digest(data) for data in entries.values() if data)
    replace_file(folder, file["name"], with_length(json.dumps(header).encode()), b"".join(entries.values()), table)
