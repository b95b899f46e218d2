"""The texts that a string's `format` stands for. Each pattern is for the whole text."""

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_CLOCK})"
LOCAL_DATE_TIME = f"{DATE}T{_LOCAL_TIME}"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "[0-9a-fA-F]{0,4}:[0-9a-fA-F:.]{1,40}"
_IPV4_NETWORK = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_NETWORK = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI = r"[a-zA-Z][a-zA-Z0-9+.\-]*:\S*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


# llguidance lacks these, or for dates and times allows what no calendar has. Those beyond the standard are pydantic's.
OWN = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[A-Za-z0-9_\-]"),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "multi-host-uri": _URI,
}
# It knows these better, in JSON. The patterns are for strings in other notations, and most allow a little more.
ROUGH = {
    "uuid": _uuid(_HEX, _HEX),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "email": r"[^@\s]+@[^@\s]+",
    "hostname": r"[a-zA-Z0-9.\-]+",
    "uri": _URI,
    "duration": "P([0-9]+[YMWD])*(T([0-9]+[HMS])+)?",
}
