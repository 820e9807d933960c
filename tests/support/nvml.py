"""Describes a GPU host to the stand-in NVML library, which the real pynvml then loads."""

IDLE_H100 = {
    "name": "H100",
    "total": 81559,
    "used": 0,
    "pid": 0,
    "lost": 0,
    "mode": 0,
    "mig": 0,
    "ecc": 0,
    "major": 9,
    "island": 0,
}


def uuid_of(index):
    return f"GPU-{index:x}{index:x}aaaaaa-0000-4000-8000-00000000000{index:x}"


class Nvml:
    def __init__(self, library, folder):
        folder.mkdir()
        self.file = folder / "gpus"
        self.env = {
            "LD_LIBRARY_PATH": library.parent,
            "STAND_IN_GPUS": self.file,
            "SCOREWRIGHT_LOCK_DIR": folder / "locks",
            "CUDA_VISIBLE_DEVICES": None,
        }

    def has(self, *gpus, driver="570.124.06"):
        """Each GPU is given as its differences from an idle H100. Returns the environment to run in."""
        lines = [" ".join(map(str, [uuid_of(index), *(IDLE_H100 | gpu).values()])) for index, gpu in enumerate(gpus)]
        temporary = self.file.with_suffix(".new")
        temporary.write_text("\n".join([driver, *lines]))
        temporary.replace(self.file)
        return self.env
