"""The inference engine, which runs in a process of its own.

Read loop.py first: it takes each step from scheduler.py (with request.py and kv_manager.py) to runner.py.
"""
