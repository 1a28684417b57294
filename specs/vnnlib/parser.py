"""VNN-LIB 1.0 and 2.0, in time that is linear in the text.

Nearly all of a large file is declarations and comparisons of two words. Runs of those are read in bulk;
recursive descent reads the rest, and finds every fault of syntax.
"""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np

from specs.phrase import suggestion
from specs.vnnlib.atoms import AtomTable
from specs.vnnlib.bulk import DECLARATION, count_comparisons
from specs.vnnlib.clauses import Conjunction, Formula, TooLarge, check_size, flatten
from specs.vnnlib.property import Property
from specs.vnnlib.scanner import Scanner, shown
from specs.vnnlib.variables import SCALAR, Variables

DEEPEST = 200

_COMMANDS = ("assert", "declare-const", "declare-network", "vnnlib-version")
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "=": "!=", "==": "!=", "!=": "=="}
_CONSTANT = -1  # its key in a linear term, beside the codes of variables

Linear = dict[int, float]


def parse_property(scanner: Scanner) -> Property:
    try:
        return _Parser(scanner).read()
    except TooLarge as error:
        raise scanner.error(str(error)) from None


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.variables = Variables(scanner)
        self.atoms = AtomTable(scanner, self.variables)
        self.asserted = Conjunction()

    def read(self) -> Property:
        scanner = self.scanner
        while scanner.peek():
            if run := scanner.take(self.atoms.forms.statements):
                self._statements(run)
            else:
                self._command()
        atoms, inputs = self.atoms.finish()
        common, _ = flatten([tuple(self.asserted.common)])
        mentions, starts = flatten(self.asserted.alternatives())
        networks, outputs = tuple(self.variables.networks), atoms.matrix[:, inputs:]
        return Property(
            inputs, outputs.shape[1], networks, atoms, common, mentions, starts, np.diff(outputs.indptr) > 0
        )

    def _statements(self, run: str) -> None:
        if "(declare-const" in run:
            pieces = DECLARATION.split(run)
            self.variables.declare_scalars(pieces[1::3], pieces[2::3])
            run = "".join(pieces[::3])
        self.asserted.common.append(self.atoms.add_simple(run))

    def _command(self) -> None:
        scanner = self.scanner
        word, opened = scanner.command(), scanner.position
        if word == "assert":
            self._require(self.asserted, depth=1, negated=False)
        elif word == "declare-const":
            if not (found := SCALAR.fullmatch(name := scanner.next())):
                raise scanner.error(f"a variable is named X_0, X_1, ... or Y_0, Y_1, ..., found {shown(name)}")
            scanner.expect("Real")
            self.variables.declare_scalars([found[1]], [found[2]])
        elif word == "declare-network":
            if self.asserted.common or self.asserted.choices:
                raise scanner.error("declare-network must come before all assertions and declare-const")
            self.variables.declare_network()
            self.atoms.adopt_networks()
        elif word == "vnnlib-version":
            if (version := scanner.next()) not in ("<1.0>", "<2.0>"):
                raise scanner.error(f"this is VNN-LIB {shown(version)}; only <1.0> and <2.0> are read")
        elif word in _IGNORED:
            while scanner.peek() not in ("(", ")", ""):
                scanner.next()
        else:
            raise scanner.error(f"unknown command {shown(word)}; {suggestion(word[:40], _COMMANDS)}")
        scanner.close(opened)

    def _require(self, whole: Conjunction, depth: int, negated: bool) -> None:
        """Read one formula and add it, or its negation, to a conjunction."""
        scanner = self.scanner
        word, opened = scanner.command(), scanner.position
        self._check_depth(depth)
        if word == "not":
            self._require(whole, depth + 1, not negated)
        elif word in _OPPOSITE:
            whole.add(self._comparison(word, depth, negated))
        elif word not in ("and", "or"):
            raise scanner.error(f"expected and, or, not or a comparison, found {shown(word)}")
        elif scanner.peek() != "(":
            raise scanner.error(f"{word} needs a formula, found {shown(scanner.next())}")
        elif (word == "and") != negated:
            while scanner.peek() == "(":
                if not negated and (run := scanner.take(self.atoms.forms.comparisons)):
                    whole.common.append(self.atoms.add_simple(run))
                else:
                    self._require(whole, depth + 1, negated)
        else:
            whole.add(self._disjunction(depth, negated))
        scanner.close(opened)

    def _disjunction(self, depth: int, negated: bool) -> Formula:
        scanner, runs = self.scanner, 0
        clauses: Formula = []
        while True:
            if not negated and (run := scanner.take(self.atoms.forms.clauses)):
                parts = run.split("(and")
                first = self.atoms.add_simple("".join(parts)).start
                ends = accumulate(map(count_comparisons, parts[1:]), initial=first)
                clauses += [(range(start, stop),) for start, stop in pairwise(ends)]
            elif not negated and (run := scanner.take(self.atoms.forms.comparisons)):
                clauses += [(range(atom, atom + 1),) for atom in self.atoms.add_simple(run)]
            elif scanner.peek() == "(":
                self._require(part := Conjunction(), depth + 1, negated)
                clauses += (formula := part.formula())
                runs += sum(map(len, formula))
            else:
                return clauses
            check_size(len(clauses), runs)

    def _comparison(self, word: str, depth: int, negated: bool) -> Formula:
        terms = self._terms(depth)
        if len(terms) < 2 or len(terms) > 2 and (negated or word == "!="):
            raise self.scanner.error(f"{word} compares two terms, found {len(terms)}")
        word = _OPPOSITE[word] if negated else word
        strict = word in ("<", ">", "!=")
        signs = (1,) if word[0] == "<" else (-1,) if word[0] == ">" else (1, -1)
        atoms = [self._atom(_sum((sign, a), (-sign, b)), strict) for a, b in pairwise(terms) for sign in signs]
        return [(atom,) for atom in atoms] if word == "!=" else [tuple(atoms)]

    def _atom(self, at_most_zero: Linear, strict: bool) -> range:
        if not all(map(math.isfinite, at_most_zero.values())):
            raise self.scanner.error("the arithmetic overflows")
        limit = -at_most_zero.pop(_CONSTANT, 0.0)
        return self.atoms.add_linear(at_most_zero, limit, strict)

    def _terms(self, depth: int) -> list[Linear]:
        """The arithmetic terms up to a closing parenthesis."""
        scanner = self.scanner
        self._check_depth(depth)
        terms: list[Linear] = []
        while True:
            before, token = scanner.position, scanner.next()
            if token in (")", "") or token == "(" and scanner.peek() in (*_COMMANDS, *_OPPOSITE):
                scanner.position = before
                return terms
            if token == "(":
                operator, opened = scanner.next(), scanner.position
                if operator not in ("+", "-", "*", "/"):
                    raise scanner.error(f"expected +, -, * or /, found {shown(operator)}")
                terms.append(self._arithmetic(operator, self._terms(depth + 1)))
                scanner.close(opened)
            elif token[0].isalpha():
                terms.append({self.variables.code(token): 1.0})
            else:
                terms.append({_CONSTANT: scanner.number(token)})

    def _arithmetic(self, operator: str, terms: list[Linear]) -> Linear:
        if not terms:
            raise self.scanner.error(f"{operator} needs a term")
        if operator == "+":
            return _sum(*((1, term) for term in terms))
        if operator == "-":
            return _sum((1 if len(terms) > 1 else -1, terms[0]), *((-1, term) for term in terms[1:]))
        if operator == "*":
            terms.sort(key=lambda term: term.keys() == {_CONSTANT})
        if any(term.keys() != {_CONSTANT} for term in terms[1:]):
            raise self.scanner.error("a product or quotient of variables is not linear")
        factor = math.prod(term[_CONSTANT] for term in terms[1:])
        if operator == "*":
            return _sum((factor, terms[0]))
        if not factor or len(terms) < 2:
            raise self.scanner.error("/ needs a divisor other than zero")
        return {key: weight / factor for key, weight in terms[0].items()}

    def _check_depth(self, depth: int) -> None:
        if depth > DEEPEST:
            raise self.scanner.error(f"parentheses nest deeper than the limit of {DEEPEST}")


def _sum(*scaled: tuple[float, Linear]) -> Linear:
    total: Linear = defaultdict(float)
    for factor, term in scaled:
        for key, weight in term.items():
            total[key] += factor * weight
    return total
