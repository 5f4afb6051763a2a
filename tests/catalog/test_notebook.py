import subprocess
import sys

# DuckDB looks once, in a process without a main file, whether it is in Jupyter.
SCRIPT = """
import sys, types
shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = types.ModuleType("IPython")
sys.modules["IPython"].get_ipython = lambda: shell
sys.modules["ipywidgets"] = None

import lossbook
from lossbook.catalog.queries import lock_down, scratch
from lossbook.store.folder import Store

lock_down(scratch())
Store.find("store").create()
print(lossbook.sql("SELECT count(*) AS n FROM perplexity", store="store"))
"""


def test_the_catalog_opens_in_a_notebook_without_ipywidgets(tmp_path):
    ran = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.stdout == "[{'n': 0}]\n", ran.stderr
