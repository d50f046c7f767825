import sys

# Spawned workers cannot import their functions from a package's __main__.
from tests.properties.runner import main

sys.exit(main())
