"""Wrote saved.tar.xz and saved.json, with the build of commit 49b4bbb first on PYTHONPATH.

It ran on torch 2.10, the oldest supported, since an older torch cannot read a newer one's distributed checkpoints.
The files record what that release wrote, and are never written again. A later release gets files of its own.
"""

import json
import os
import pickle
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from released_modes import AFTER_SAVING, ARCHIVE, DIGESTS, MODES, SHARDED_MODES, digest, distributed_state, start, train


class PortableWriter(dcp.FileSystemWriter):
    def storage_meta(self):
        """Leaves out the folder's path, whose class depends on the system and on Python's version."""
        return


def resumed_digests(optimizer):
    saved = digest(optimizer)
    train(optimizer, AFTER_SAVING)
    return {"saved": saved, "resumed": digest(optimizer)}


def write_whole(mode, folder):
    model, optimizer = start(mode)
    folder.mkdir()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(optimizer, protocol=4))
    dcp.save(distributed_state(model, optimizer), storage_writer=PortableWriter(folder / "unsharded"), no_dist=True)
    return resumed_digests(optimizer)


def write_shards(rank, root):
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=2)
    digests = {}
    for name, mode in SHARDED_MODES.items():
        model, optimizer = start(mode, sharded=True)
        dcp.save(distributed_state(model, optimizer), storage_writer=PortableWriter(root / name / "sharded"))
        digests[name] = resumed_digests(optimizer)
    (root / f"rank{rank}.json").write_text(json.dumps(digests))
    dist.destroy_process_group()


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        digests = {"whole": {name: write_whole(mode, root / name) for name, mode in MODES.items()}}
        torch.multiprocessing.spawn(write_shards, (root,), nprocs=2)
        digests |= {f"rank{rank}": json.loads((root / f"rank{rank}.json").read_text()) for rank in range(2)}
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in MODES:
                archive.add(root / name, name, filter=anonymous)
    DIGESTS.write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main()
