"""List the tests that were skipped in the JUnit reports named in argv, by reason."""

import sys
from collections import Counter, defaultdict
from xml.etree import ElementTree

skipped = defaultdict(Counter)
for report in sys.argv[1:]:
    for case in ElementTree.parse(report).iter("testcase"):
        if (skip := case.find("skipped")) is not None:
            function = case.get("name").partition("[")[0]
            skipped[skip.get("message")][f"{case.get('classname')}::{function}"] += 1

for reason, tests in sorted(skipped.items()):
    print(f"{tests.total()} skipped: {reason}")
    for test, count in sorted(tests.items()):
        print(f"  {test}" + f" ({count} cases)" * (count > 1))
if not skipped:
    print("No test was skipped.")
