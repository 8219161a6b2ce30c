"""A contract for import-linter, which has none of this kind."""

from importlinter import Contract, ContractCheck, fields, output


class NoOwnPackage(Contract):
    """A package's `__init__` imports its modules, so one that imports it back makes a cycle."""

    outsiders = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        found = [
            f"{module} imports {imported}"
            for module in sorted(graph.modules)
            if not module.startswith(tuple(self.outsiders))
            for imported in graph.find_modules_directly_imported_by(module)
            if module.startswith(f"{imported}.")
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
