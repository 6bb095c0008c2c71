"""What a launcher starts for `processes.launched`."""

import os
import sys
from multiprocessing.connection import Client

from tests.network.processes import serve

serve(Client(sys.argv[1]), int(os.environ.get("PMI_RANK") or os.environ["RANK"]))
