"""Comments as jobstats and the IU script write them."""

import base64
import gzip
import json

from tests.support.samples import START


def blob(content):
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps(content).encode())).decode()


def entry(serial="0323818055410", utilization=80, begins=0, seconds=1000, **changes):
    values = {
        "serial": serial,
        "pid": 7,
        "gpuUtilization": utilization,
        "memoryUtilization": 41,
        "maxMemoryUsage": 15511.0,
        "time": seconds * 1000,
        "startTime": None if begins is None else (START + begins) * 10**6,
    }
    return {key: value for key, value in {**values, **changes}.items() if value is not None}


def array(*entries):
    return json.dumps(entries)
