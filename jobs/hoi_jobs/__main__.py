"""`python -m hoi_jobs`"""

import sys

from hoi_jobs.cli import main

sys.exit(main())
