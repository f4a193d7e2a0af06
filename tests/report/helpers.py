"""Reads the JSON data of a report."""

import itertools
import json
import re


def read_page_data(result):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', (result / "report.html").read_text())[1])


def get_item_lists(data, table_name):
    if table_name not in data:
        return []
    column = data[table_name]["items"]
    items = (data["items"]["item"][index] for index in column["values"])
    return [list(itertools.islice(items, length)) for length in column["lengths"]]
