"""`write_saved.py COMMIT` wrote the folder of that name, with the build of that commit first on PYTHONPATH.

It ran on torch 2.10, the oldest supported, since an older torch cannot read a newer one's distributed checkpoints.
The files record what that release wrote, and are never written again. A later release gets files of its own.
"""

import json
import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from released_modes import MODES
from released_runs import AFTER_SAVING, digest, distributed_state, resumed_digest, start, train


class PortableWriter(dcp.FileSystemWriter):
    def storage_meta(self):
        """Leaves out the folder's path, whose class depends on the system and on Python's version."""
        return


def modes_of(commit):
    return {name.partition("/")[2]: mode for name, mode in MODES.items() if name.startswith(commit)}


def resumed_digests(mode, optimizer):
    saved = digest(optimizer)
    train(mode, optimizer, AFTER_SAVING)
    return {"saved": saved, "resumed": resumed_digest(mode, optimizer)}


def write_whole(mode, folder):
    model, optimizer = start(mode)
    folder.mkdir()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(optimizer, protocol=4))
    dcp.save(distributed_state(model, optimizer), storage_writer=PortableWriter(folder / "unsharded"), no_dist=True)
    return resumed_digests(mode, optimizer)


def write_shards(rank, root, commit):
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=2)
    digests = {}
    for name, mode in modes_of(commit).items():
        if not mode.sharded:
            continue
        model, optimizer = start(mode, sharded=True)
        dcp.save(distributed_state(model, optimizer), storage_writer=PortableWriter(root / name / "sharded"))
        digests[name] = resumed_digests(mode, optimizer)
    (root / f"rank{rank}.json").write_text(json.dumps(digests))
    dist.destroy_process_group()


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(commit):
    modes, target = modes_of(commit), Path(__file__).with_name(commit)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        digests = {"whole": {name: write_whole(mode, root / name) for name, mode in modes.items()}}
        torch.multiprocessing.spawn(write_shards, (root, commit), nprocs=2)
        digests |= {f"rank{rank}": json.loads((root / f"rank{rank}.json").read_text()) for rank in range(2)}
        with tarfile.open(target / "saved.tar.xz", "w:xz") as archive:
            for name in modes:
                archive.add(root / name, name, filter=anonymous)
    (target / "saved.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
