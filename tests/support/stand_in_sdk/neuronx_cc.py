"""A stand-in for neuronx-cc, with its documented command line and its litter. A NEFF is the marked HLO.

STAND_IN_CC_FAILS is "KIND: WORDS", with which it fails for graphs of that kind. It then hangs on all others
if STAND_IN_CC_HANGS names a folder, where it notes each process that goes on writing.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(prog="neuronx-cc", allow_abbrev=False)
parser.add_argument("command", choices=["compile"])
parser.add_argument("model", type=Path)
parser.add_argument("--framework", required=True, choices=["XLA"])
parser.add_argument("--target", required=True, choices=["inf2", "trn1", "trn1n", "trn2"])
parser.add_argument("--model-type", choices=["generic", "transformer", "unet-inference"])
parser.add_argument("--auto-cast", choices=["none", "matmult", "all"])
parser.add_argument("--optlevel", "-O", choices=["1", "2", "3"])
parser.add_argument("--enable-mixed-precision-accumulation", action="store_true")
parser.add_argument("--disable-mixed-precision-accumulation", action="store_true")
parser.add_argument("--output", type=Path, default=Path("file.neff"))
arguments = parser.parse_args()

module = arguments.model.read_bytes()
kind = module[2 : 2 + module[1]].decode()  # a module's name is its first field
Path("log-neuron-cc.txt").write_text(" ".join(sys.argv))
drafts = Path(tempfile.mkdtemp(prefix="neuronxcc-"))
failing, _, words = os.environ.get("STAND_IN_CC_FAILS", "").partition(": ")
hanging = os.environ.get("STAND_IN_CC_HANGS")
if kind == failing:
    for _ in range(600 if hanging else 0):
        if os.listdir(hanging):
            break
        time.sleep(0.05)
    if words == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    print("...", flush=True)
    sys.exit(f"{words}\n" + "ERROR [neuronxcc.driver.CommandDriver]: a line of its traceback\n" * 40)
if hanging:
    if os.fork():  # as the driver waits for its back end
        os.wait()
    Path(hanging, str(os.getpid())).touch()
    for _ in range(600):
        drafts.mkdir(parents=True, exist_ok=True)
        time.sleep(0.05)
arguments.output.write_bytes(b"stand-in NEFF\n" + module)
