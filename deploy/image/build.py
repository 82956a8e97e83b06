"""Packs a static kvrouter binary as an OCI image, in a tar archive, with no container engine.

The same inputs give the same bytes. deploy/Dockerfile makes an image with the same user, variables and entry point.
"""

import argparse
import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path
from typing import Any

USER = 65532
STATE = "var/lib/kvrouter"
MEDIA = "application/vnd.oci.image."
CONFIG = {
    "User": f"{USER}:{USER}",
    "Entrypoint": ["/kvrouter"],
    "Env": ["PATH=/", f"KVROUTER_STATE_DIR=/{STATE}", f"HF_HOME=/{STATE}/huggingface"],
    "ExposedPorts": {f"{port}/tcp": {} for port in (8080, 8081, 8082, 4222)},
    "WorkingDir": "/",
}


def pack(files: dict[str, bytes], folders: tuple[str, ...] = ()) -> bytes:
    parents = {str(parent) for name in (*files, *folders) for parent in Path(name).parents} - {"."}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in sorted({*files, *folders, *parents}):
            entry, data = tarfile.TarInfo(name), files.get(name, b"")
            entry.size = len(data)
            entry.type = tarfile.REGTYPE if name in files else tarfile.DIRTYPE
            entry.mode = {"kvrouter": 0o755, "tmp": 0o1777}.get(name, 0o644 if name in files else 0o755)
            entry.uid = entry.gid = USER if name == STATE else 0  # a named volume takes this folder's owner
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def root(binary: Path, packages: Path) -> bytes:
    files = {
        "kvrouter": binary.read_bytes(),
        "etc/passwd": f"nonroot:x:{USER}:{USER}::/{STATE}:/sbin/nologin\n".encode(),
        "etc/group": f"nonroot:x:{USER}:\n".encode(),
        "etc/ssl/certs/ca-certificates.crt": (packages / "certifi/cacert.pem").read_bytes(),
        "usr/share/licenses/kvrouter/LICENSE": (Path(__file__).parents[2] / "LICENSE").read_bytes(),
    }
    for path in packages.glob("*.dist-info/**/LICENSE*"):
        files[f"usr/share/licenses/{path.relative_to(packages).parts[0].split('-')[0]}/{path.name}"] = path.read_bytes()
    # A chat template that prints the date must see the engine's time zone.
    for zone in (packages / "tzdata/zones").read_text().split():
        files[f"usr/share/zoneinfo/{zone}"] = (packages / "tzdata/zoneinfo" / zone).read_bytes()
    return pack(files, (STATE, "tmp"))


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def path_of(blob: dict[str, Any]) -> str:
    return "blobs/" + str(blob["digest"]).replace(":", "/")


def image(layer: bytes, architecture: str, version: str) -> bytes:
    files: dict[str, bytes] = {}

    def store(kind: str, data: bytes) -> dict[str, Any]:
        blob = {"mediaType": MEDIA + kind, "digest": digest(data), "size": len(data)}
        files[path_of(blob)] = data
        return blob

    def encode(document: object) -> bytes:
        return json.dumps(document).encode()

    platform = {"os": "linux", "architecture": architecture}
    rootfs = {"type": "layers", "diff_ids": [digest(layer)]}
    settings = {**CONFIG, "Labels": {"org.opencontainers.image.version": version}}
    config = store("config.v1+json", encode({**platform, "config": settings, "rootfs": rootfs}))
    packed = store("layer.v1.tar+gzip", gzip.compress(layer, compresslevel=6, mtime=0))
    parts = {"schemaVersion": 2, "mediaType": MEDIA + "manifest.v1+json", "config": config, "layers": [packed]}
    tag = f"kvrouter:{version}"
    names = {"org.opencontainers.image.ref.name": version, "io.containerd.image.name": f"docker.io/library/{tag}"}
    manifest = {**store("manifest.v1+json", encode(parts)), "platform": platform, "annotations": names}
    files["oci-layout"] = encode({"imageLayoutVersion": "1.0.0"})
    files["index.json"] = encode({"schemaVersion": 2, "mediaType": MEDIA + "index.v1+json", "manifests": [manifest]})
    # docker load and crane read this instead of the index.
    files["manifest.json"] = encode([{"Config": path_of(config), "RepoTags": [tag], "Layers": [path_of(packed)]}])
    return pack(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="kvrouter, built for Linux without cgo")
    parser.add_argument("--architecture", required=True, help="the binary's, as Go names it")
    parser.add_argument("--version", required=True, help="the image's tag")
    parser.add_argument("--packages", type=Path, required=True, help="where pip has put certifi and tzdata")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    args.output.write_bytes(image(root(args.binary, args.packages), args.architecture, args.version.replace("+", "_")))


if __name__ == "__main__":
    main()
