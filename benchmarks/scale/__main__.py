import argparse

from benchmarks.scale import agents, core, floods, restart, scrape, soak
from benchmarks.support import figures, isolation

BENCHMARKS = {
    "core": core,
    "restart": restart,
    "agents": agents,
    "scrape": scrape,
    "floods": floods,
    "soak": soak,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    names = parser.add_subparsers(dest="name", required=True)
    for name, module in BENCHMARKS.items():
        summary = module.__doc__.partition("\n")[0]
        module.add_options(names.add_parser(name, help=summary, description=module.__doc__))
    options = parser.parse_args()
    missed = False
    try:
        with isolation.namespace():
            for figure in BENCHMARKS[options.name].run(options):
                print(figure, flush=True)
                missed |= not figure.is_met
    finally:
        print(f"({figures.machine()}; {figures.stolen()})")
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
