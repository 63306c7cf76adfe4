"""What the tests and benchmarks share: database servers, nodes and sample figures."""

import pytest

pytest.register_assert_rewrite("tests.support.host", "tests.support.jobs")
