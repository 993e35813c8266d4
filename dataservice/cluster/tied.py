"""`python -m dataservice.cluster.tied PARENT ARGUMENT...` becomes `dataservice ARGUMENT...`, and dies with PARENT."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.executable, [sys.executable, "-P", "-m", "dataservice", *sys.argv[2:]])
