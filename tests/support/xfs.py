"""A loop-mounted XFS, which can clone."""

import subprocess
from contextlib import contextmanager


@contextmanager
def mounted_xfs(folder, size):
    """Raises OSError or CalledProcessError without xfsprogs or the right to mount."""
    image, mount = folder / "xfs.img", folder / "xfs"
    mount.mkdir(exist_ok=True)
    with open(image, "wb") as file:
        file.truncate(size)
    try:
        subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, mount], check=True)
        try:
            yield mount
        finally:
            subprocess.run(["umount", mount], check=True)
    finally:
        image.unlink()
