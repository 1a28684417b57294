"""VNN-LIB 1.0 and 2.0, in time that is linear in the text.

Nearly all of a large file is declarations and comparisons of two words. Runs of those are read in bulk;
recursive descent reads the rest, and finds every fault of syntax. Arithmetic is exact, and each comparison's
numbers are rounded once, at the end.
"""

import math
import sys
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from specs.phrase import suggestion
from specs.vnnlib.atoms import AtomTable
from specs.vnnlib.bulk import DECLARATION, count_comparisons
from specs.vnnlib.clauses import Conjunction, Formula, TooLarge, check_size, flatten
from specs.vnnlib.deadline import seconds_left
from specs.vnnlib.property import Property
from specs.vnnlib.scanner import Scanner, shown
from specs.vnnlib.variables import SCALAR, Variables

DEEPEST = 200
MOST_DIGITS = 5000  # the most digits of an exact number; any float64 has fewer

_COMMANDS = ("assert", "declare-const", "declare-network", "vnnlib-version")
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "=": "!=", "==": "!=", "!=": "=="}
_CONSTANT = -1  # the constant's key in a linear term, beside the codes of variables

Linear = dict[int, Fraction]
_ZERO = Fraction(0)
_ONE = Fraction(1)


def parse_property(scanner: Scanner, deadline: float = math.inf) -> Property:
    try:
        return _Parser(scanner, deadline).read()
    except TooLarge as error:
        raise scanner.error(str(error)) from None


class _Parser:
    """A recursive descent over one property's text."""

    def __init__(self, scanner: Scanner, deadline: float) -> None:
        self.scanner = scanner
        self.deadline = deadline
        self.variables = Variables(scanner)
        self.atoms = AtomTable(scanner, self.variables)
        self.asserted = Conjunction()

    def read(self) -> Property:
        scanner = self.scanner
        while scanner.peek():
            seconds_left(self.deadline)
            if run := scanner.take(self.atoms.forms.statements):
                self._statements(run)
            else:
                self._command()
        atoms, inputs = self.atoms.finish()
        common, _ = flatten([tuple(self.asserted.common)])
        mentions, starts = flatten(self.asserted.alternatives())
        networks = tuple(self.variables.networks)
        outputs = atoms.matrix[:, inputs:]
        return Property(
            inputs=inputs,
            outputs=outputs.shape[1],
            networks=networks,
            atoms=atoms,
            common=common,
            mentions=mentions,
            starts=starts,
            conditions=np.diff(outputs.indptr) > 0,
        )

    def _statements(self, run: str) -> None:
        if "(declare-const" in run:
            pieces = DECLARATION.split(run)
            self.variables.declare_scalars(pieces[1::3], pieces[2::3])
            run = "".join(pieces[::3])
        self.asserted.common.append(self.atoms.add_simple(run))

    def _command(self) -> None:
        scanner = self.scanner
        word = scanner.command()
        opened = scanner.position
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
        word = scanner.command()
        opened = scanner.position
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
                seconds_left(self.deadline)
                if not negated and (run := scanner.take(self.atoms.forms.comparisons)):
                    whole.common.append(self.atoms.add_simple(run))
                else:
                    self._require(whole, depth + 1, negated)
        else:
            whole.add(self._disjunction(depth, negated))
        scanner.close(opened)

    def _disjunction(self, depth: int, negated: bool) -> Formula:
        scanner = self.scanner
        runs = 0
        clauses: Formula = []
        while True:
            seconds_left(self.deadline)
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
        atoms = [atom for a, b in pairwise(terms) for atom in self._atoms(self._sum([a, _negated(b)]), signs, strict)]
        return [(atom,) for atom in atoms] if word == "!=" else [tuple(atoms)]

    def _atoms(self, term: Linear, signs: tuple[int, ...], strict: bool) -> list[range]:
        """Add an atom `sign * term <= 0`, or `<` if strict, for each sign, and return their numbers."""
        limit = -term.pop(_CONSTANT, _ZERO)
        weights = {code: weight for code, weight in term.items() if weight}
        if len(weights) == 1:
            ((code, weight),) = weights.items()
            limit = limit / abs(weight)
            weights = {code: weight / abs(weight)}
        exact = [limit, *weights.values()]
        try:
            read = list(map(float, exact))
        except OverflowError:
            raise self.scanner.error("the arithmetic overflows") from None
        if any(abs(weight) < sys.float_info.min for weight in read[1:]):
            raise self.scanner.error("the arithmetic underflows")
        if not weights:  # only the constant's sign matters, and that must not round away
            read = [(limit > 0) - (limit < 0)]
        faithful = all(
            Decimal(repr(a)).as_integer_ratio() == b.as_integer_ratio() for a, b in zip(read, exact, strict=True)
        )
        rows = ([sign * number for number in read] for sign in signs)
        return [
            self.atoms.add_linear(dict(zip(weights, row[1:], strict=True)), row[0], strict, faithful) for row in rows
        ]

    def _terms(self, depth: int) -> list[Linear]:
        """Parse the arithmetic terms up to a closing parenthesis, each as a linear form."""
        scanner = self.scanner
        self._check_depth(depth)
        terms: list[Linear] = []
        while True:
            seconds_left(self.deadline)
            before = scanner.position
            token = scanner.next()
            if token in (")", "") or token == "(" and scanner.peek() in (*_COMMANDS, *_OPPOSITE):
                scanner.position = before
                return terms
            if token == "(":
                operator = scanner.next()
                opened = scanner.position
                if operator not in ("+", "-", "*", "/"):
                    raise scanner.error(f"expected +, -, * or /, found {shown(operator)}")
                terms.append(self._arithmetic(operator, self._terms(depth + 1)))
                scanner.close(opened)
            elif token[0].isalpha():
                terms.append({self.variables.code(token): _ONE})
            else:
                terms.append({_CONSTANT: self._number(token)})

    def _number(self, token: str) -> Fraction:
        self.scanner.number(token)
        exponent = token.lower().partition("e")[2]
        if len(token) > MOST_DIGITS or exponent and abs(float(exponent)) > MOST_DIGITS:
            raise self.scanner.error(f"the number {shown(token)} has more than the limit of {MOST_DIGITS:,} digits")
        return Fraction(*Decimal(token).as_integer_ratio())

    def _arithmetic(self, operator: str, terms: list[Linear]) -> Linear:
        if not terms:
            raise self.scanner.error(f"{operator} needs a term")
        if operator == "+":
            return self._sum(terms)
        if operator == "-":
            return self._sum([terms[0], *map(_negated, terms[1:])]) if len(terms) > 1 else _negated(terms[0])
        if operator == "*":
            terms.sort(key=lambda term: term.keys() == {_CONSTANT})
        if any(term.keys() != {_CONSTANT} for term in terms[1:]):
            raise self.scanner.error("a product or quotient of variables is not linear")
        product = terms[0]
        factors = [term[_CONSTANT] for term in terms[1:]]
        if operator == "/" and not (factors and all(factors)):
            raise self.scanner.error("/ needs a divisor other than zero")
        for factor in factors if operator == "*" else [1 / factor for factor in factors]:
            seconds_left(self.deadline)
            product = {key: factor if w is _ONE else self._checked(w * factor) for key, w in product.items()}
        return product

    def _sum(self, terms: list[Linear]) -> Linear:
        total: Linear = {}
        for term in terms:
            seconds_left(self.deadline)
            for key, weight in term.items():
                total[key] = self._checked(total[key] + weight) if key in total else weight
        return total

    def _checked(self, number: Fraction) -> Fraction:
        if max(number.numerator.bit_length(), number.denominator.bit_length()) > MOST_DIGITS * math.log2(10):
            raise self.scanner.error(f"the arithmetic needs more than the limit of {MOST_DIGITS:,} digits")
        return number

    def _check_depth(self, depth: int) -> None:
        if depth > DEEPEST:
            raise self.scanner.error(f"parentheses nest deeper than the limit of {DEEPEST}")


def _negated(term: Linear) -> Linear:
    return {key: -weight for key, weight in term.items()}
