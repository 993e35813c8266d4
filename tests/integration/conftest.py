import os

from tests.processes import OFFLINE

# Before any test imports the libraries that read them.
os.environ.update({name: value for name, value in OFFLINE.items() if name != "OMP_NUM_THREADS"})
