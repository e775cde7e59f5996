"""A seeded market of daily bars with renames, reused tickers and late, revised and duplicated actions."""

import math
from dataclasses import dataclass, field
from random import Random

import polars as pl

import ingest
from replay import Instrument
from replay.times import DAY, to_ns
from tests.support.model import CompanyModel

START = to_ns("2024-01-01")
DAY_COUNT = 32
OUTLIER_WINDOW = 4
UNIVERSE = "index"


def get_time(day):
    return START + round(day * DAY)


@dataclass
class Company:
    symbols: dict[int, str]
    """By each day on which it has a bar."""
    splits: list[tuple[int, float]] = field(default_factory=list)
    """The ex-date's day and the ratio of each split that really happened."""


class CompanyMarket:
    """`rows` holds the rows of each kind. `is_reversed` reverses only the alphabetical order of tickers."""

    def __init__(self, seed, is_reversed=False):
        self._random = random = Random(seed)
        letters = "ABCDEFGHIJKLMNOP"[:: -1 if is_reversed else 1]
        self._unused_symbols = [f"SIM:{letter}" for letter in random.sample(letters, len(letters))]
        # The ratios are distinct, because an import merges equal splits of one symbol within 30 days.
        self._unused_ratios = [1.5 + index / 32 for index in random.sample(range(64), 64)]
        self.rows = {"instrument": [], "universe": [], "corporate_action": [], "bar": []}
        self.companies = [self._create_company(0) for _ in range(3)]
        for day in sorted(random.sample(range(6, DAY_COUNT - 4, 3), 4)):
            self._add_symbol_change(day)
        self._true_model = self._build_true_model()
        self._company_ids = {self._get_company_id(company) for company in self.companies}
        for company in self.companies:
            self._add_memberships(company)
            self._add_actions_and_bars(company)

    def write(self, lake):
        ingest.configure(lake, thresholds={"window": OUTLIER_WINDOW, "min_returns": 2})
        for kind, rows in self.rows.items():
            ingest.append(lake, kind, pl.from_dicts(rows, infer_schema_length=None))

    def _create_company(self, first_day, symbol=None):
        return Company(dict.fromkeys(range(first_day, DAY_COUNT), symbol or self._unused_symbols.pop()))

    def _add_row(self, kind, symbol, day, known_day, **fields):
        times = {"ts": get_time(day), "available_at": get_time(known_day)}
        self.rows[kind].append({"instrument": symbol, "retracted": False} | times | fields)

    def _add_symbol_change(self, day):
        random = self._random
        company, other = random.sample(
            [one for one in self.companies if {day - 1, day} <= one.symbols.keys()], 2
        )
        symbol, known_day = company.symbols[day], day + random.choice([-4.5, 0, 1.5, 4.5])
        change = random.choice(["rename", "rename", "reuse", "swap", "take", "delist", "retracted rename"])
        if change == "delist":
            company.symbols = {key: value for key, value in company.symbols.items() if key < day}
            self._add_row("instrument", symbol, day, day, state="delisted")
        elif change == "retracted rename":
            false_symbol, fields = self._unused_symbols.pop(), {"state": "renamed", "previous_id": symbol}
            self._add_row("instrument", false_symbol, day, day - 0.5, **fields)
            self._add_row("instrument", false_symbol, day, day + 1.5, **fields, retracted=True)
        else:
            self._rename_company(
                company,
                other.symbols[day] if change == "swap" else self._unused_symbols.pop(),
                day,
                known_day,
            )
        if change in ("swap", "take"):
            self._rename_company(other, symbol, day, known_day)
        if change in ("reuse", "delist"):
            self.companies.append(self._create_company(day + 1, symbol))
            self._add_row("instrument", symbol, day + 1, day + 1, state="listed")

    def _rename_company(self, company, symbol, day, known_day):
        self._add_row("instrument", symbol, day, known_day, state="renamed", previous_id=company.symbols[day])
        company.symbols |= dict.fromkeys(range(day, DAY_COUNT), symbol)

    def _build_true_model(self):
        rows = [row | {"source": "user"} for row in self.rows["instrument"]]
        listings = [Instrument(**row, revision=int(row["retracted"])) for row in rows]
        return CompanyModel(listings, get_time(2 * DAY_COUNT))

    def _get_company_id(self, company):
        day, symbol = min(company.symbols.items())
        return self._true_model.get_company(symbol, get_time(day))

    def _add_memberships(self, company):
        days = sorted(self._random.sample(list(company.symbols), self._random.randint(1, 2)))
        for day, is_member in zip(days, [True, False], strict=False):
            symbol = company.symbols[day if is_member else day - 1]
            known_day = day + self._random.choice([0, 0, 2.5])
            self._add_row("universe", symbol, day, known_day, universe=UNIVERSE, member=is_member)

    def _add_actions_and_bars(self, company):
        random, days = self._random, list(company.symbols)
        ex_days = random.choices(days[2:] or days[1:], k=2)
        # Each rename has an ex-date next to it.
        renamed_days = [day for day in days[2:] if company.symbols[day] != company.symbols[day - 1]]
        ex_days += [day + random.choice([-1, 0, 0, 1]) for day in renamed_days]
        price = random.uniform(50, 200)
        for day, symbol in company.symbols.items():
            if day in ex_days:
                for action in self._generate_actions(price):
                    price /= self._add_action(company, day, action)
            price *= math.exp(0.01 if day % 2 else -0.01)
            prices = dict.fromkeys(["open", "high", "low", "close"], price)
            self._add_row("bar", symbol, day, day + 1, timeframe="1d", volume=100.0, **prices)

    def _generate_actions(self, price):
        random = self._random
        regular = {"action": "dividend", "subtype": "regular", "amount": round(price / 100, 4)}
        special = regular | {"subtype": "special", "amount": regular["amount"] * random.choice([1, 2])}
        split, bonus = (
            {
                "action": "split",
                "subtype": "regular",
                "ratio": self._unused_ratios.pop() ** random.choice([1, -1]),
            }
            for _ in range(2)
        )
        return random.choice(
            [[split], [regular], [regular, special], [split, regular], [split, bonus], [split, split]]
        )

    def _add_action(self, company, day, action):
        """Add the listings of `action`, and return the ratio by which it really divides the price."""
        random, model = self._random, self._true_model
        history = random.choice(["final", "final", "final", "corrected", "moved", "retracted"])
        known_day = day + random.choice([-5.5, -2.5, 0, 1.5, 4.5])
        company_id = self._get_company_id(company)
        if model.get_owner(company.symbols[day], get_time(day), get_time(known_day)) != company_id:
            known_day = day + 0.5
        owners = {
            symbol: model.get_owner(symbol, get_time(day), get_time(known_day))
            for symbol in company.symbols.values()
        }
        symbols = [symbol for symbol, owner in owners.items() if owner == company_id]
        # A second equal split counts only if it shares a symbol with the first.
        if (day, action.get("ratio")) not in company.splits:
            symbols = random.sample(symbols, random.choice([1, len(symbols)]))
        # A copy under a symbol that no company held at the time must have no effect.
        symbols += [
            symbol
            for symbol, owner in owners.items()
            if owner not in self._company_ids and random.random() < 0.5
        ]
        action_id = str(len(self.rows["corporate_action"]))
        value_field = "ratio" if action["action"] == "split" else "amount"
        for index, symbol in enumerate(symbols):
            fields = action | {"action_id": action_id, "source": "a"}
            if index and value_field == "amount" and random.random() < 0.5:
                fields |= {"source": "b", "amount": action["amount"] * 1.001}
            first_fields = (
                fields | {value_field: fields[value_field] * 1.5} if history == "corrected" else fields
            )
            self._add_row("corporate_action", symbol, day - (history == "moved"), known_day, **first_fields)
            if history != "final":
                is_retracted = history == "retracted"
                self._add_row(
                    "corporate_action", symbol, day, known_day + 4.25, **fields, retracted=is_retracted
                )
        if history == "retracted" or value_field == "amount":
            return 1
        company.splits.append((day, action["ratio"]))
        return action["ratio"]
