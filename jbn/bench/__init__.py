"""jbn timed beside its peers. `python -m jbn.bench --help` lists the suites.

A suite (`suites.py`) is a list of cases: `layers` or whole `networks`. `measure.py` checks each
contender of a case and then times it (`timers.py`), and `report.py` shows the results.
"""
