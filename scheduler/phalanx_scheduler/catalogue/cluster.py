"""A cluster file, read into the site that the planner searches. `docs/planning.md` has its keys."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from phalanx.errors import InputError
from phalanx.inputs import fields, hostlist, ranges
from phalanx.inputs.quoting import quote
from phalanx.inputs.yamlfile import read_mapping
from phalanx_scheduler.catalogue import entries
from phalanx_scheduler.catalogue.section import Section
from phalanx_scheduler.cost.hardware import Accelerator, System
from phalanx_scheduler.cost.money import Electricity, Price
from phalanx_scheduler.cost.site import Pool, Site

NODES_MAX = hostlist.NAMES_MAX


def load(cluster_file: Path | None = None) -> Site:
    """Unless the file lists its nodes, there are as many of each accelerator as are wanted."""
    if cluster_file is None:
        return _built_in()
    document = read_mapping(cluster_file)
    parts = Section(document, document.values).parts("accelerators", "prices", "electricity", "nodes")
    site = _built_in()
    if "accelerators" in parts:
        site = Site(entries.extend(site.accelerators, parts["accelerators"]))
    prices = _prices(parts["prices"], site) if "prices" in parts else {}
    electricity = parts["electricity"].read(_ELECTRICITY) if "electricity" in parts else {}
    pools = _pools(parts["nodes"], site, prices) if "nodes" in parts else ()
    return Site(site.accelerators, pools or _unlimited(site.accelerators, prices), Electricity(**electricity))


@cache
def _built_in() -> Site:
    return Site(entries.built_in(), _unlimited(entries.built_in(), {}))


def _unlimited(chips: tuple[Accelerator, ...], prices: dict[str, Price]) -> tuple[Pool, ...]:
    return tuple(Pool(chip.name, System.usual(chip), price=prices.get(chip.name, Price())) for chip in chips)


def _prices(section: Section, site: Site) -> dict[str, Price]:
    prices: dict[str, Price] = {}
    for name, entry in section.entries():
        with fields.prefixed(entry.place, "prices"):
            chip = entries.require(site, name)
        if chip.name in prices:
            raise entry.error(f"{chip.name} already has a price: keep one")
        prices[chip.name] = _price(entry)
    return prices


def _price(entry: Section) -> Price:
    if isinstance(entry.value, str):
        with fields.prefixed(entry.place, str(entry.path[-1])):
            return Price(per_hour=_PRICE["per_hour"](entry.value))
    given = entry.read(_PRICE)
    if given.keys() not in ({"per_hour"}, {"purchase"}, {"purchase", "lifetime_years"}):
        raise entry.error("give either per_hour, or purchase and lifetime_years")
    return Price(**given)


def _pools(section: Section, site: Site, prices: dict[str, Price]) -> tuple[Pool, ...]:
    """Groups that differ only in their nodes' names are one pool, so that a job can span them."""
    keys = {**_GROUP, "accelerator": lambda value: entries.require(site, fields.text(value))}
    sizes: dict[Pool, int] = {}
    listed: set[str] = set()
    chosen: set[str] = set()
    for group in section.items():
        given = group.read(keys)
        system, nodes = _system(given, group), _count(given, group, listed)
        price = prices.get(system.accelerator.name, Price())
        if "price" in given:
            price = _price(group.parts(*keys)["price"])
        pool = Pool(given.get("name", ""), system, price=price)
        if pool.name in chosen and pool not in sizes:
            raise group.error(f"other nodes are already named {quote(pool.name)}: choose another name")
        chosen |= {pool.name} - {""}
        sizes[pool] = sizes.get(pool, 0) + nodes
        if sum(sizes.values()) > NODES_MAX or len(sizes) > entries.ENTRIES_MAX:
            raise group.error(f"a file may have {NODES_MAX:,} nodes of {entries.ENTRIES_MAX} kinds at most")
    return tuple(
        replace(pool, name=pool.name or _free_name(pool.system.accelerator.name, chosen), nodes=nodes)
        for pool, nodes in sizes.items()
    )


def _system(given: dict[str, Any], group: Section) -> System:
    if "accelerator" not in given:
        raise group.error("say what these nodes have, as in `accelerator: H100`")
    chip: Accelerator = given["accelerator"]
    per_node = given.get("gpus_per_node", chip.per_node)
    return System(
        chip,
        per_node,
        given.get("scaleup_domain", entries.domain_of(chip, per_node)),
        given["nic_gbps_per_node"] / per_node if "nic_gbps_per_node" in given else chip.nic_gbps,
        given.get("oversubscription", 1.0),
    )


def _count(given: dict[str, Any], group: Section, listed: set[str]) -> int:
    names = given.get("names", ())
    for name in names:
        if name in listed:
            raise group.error(f"the node {quote(name)} is listed twice: keep it in one group")
        listed.add(name)
    count: int = given.get("count", len(names))
    if not count:
        raise group.error('say which nodes, as in `names: "gpu[01-16]"`, or how many, as in `count: 16`')
    if names and count != len(names):
        raise group.error(f"count is {count:,}, but there are {len(names):,} names: keep one of the two")
    return count


def _free_name(wanted: str, taken: set[str]) -> str:
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted} #{number}"
    taken.add(name)
    return name


def _oversubscription(value: object) -> float:
    """Network people write it as `3:1`."""
    down, colon, up = fields.text(value).partition(":")
    ratio = fields.number(down) / (ranges.real(1, 1000)(up) if colon else 1)
    if not 1 <= ratio <= 1000:
        raise InputError(f"expected a ratio from 1 to 1,000, such as 3 or 3:1, got {quote(value)}")
    return ratio


_Converters = dict[str, Callable[[object], Any]]
_PRICE: _Converters = {
    "per_hour": ranges.real(0, 1e9),
    "purchase": ranges.real(0, 1e12),
    "lifetime_years": ranges.real(0.1, 100),
}
_ELECTRICITY: _Converters = {"pue": ranges.real(1, 10), "price_per_kwh": ranges.real(0, 1e6)}
_GROUP: _Converters = {
    "name": entries.label,
    "names": fields.hostnames,
    "count": ranges.whole(1, NODES_MAX),
    "gpus_per_node": ranges.whole(1, entries.PER_NODE_MAX),
    "nic_gbps_per_node": ranges.real(0.1, 1e6),
    "scaleup_domain": ranges.whole(1, entries.DOMAIN_MAX),
    "oversubscription": _oversubscription,
    "price": lambda value: value,  # It has keys, and lines, of its own.
}
