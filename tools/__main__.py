import sys

from ckpt.tools.main import main

sys.exit(main())
