"""A name that would be markup on a page and an order to a terminal, and how it must be shown."""

import re

HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[31m\x9b\u202e&amp;"
SHOWN = r"</script><img src=x onerror=alert(1)>\x1b[31m\x9b\u202e&amp;"
OBEYED = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
