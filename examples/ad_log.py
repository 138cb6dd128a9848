"""Write a synthetic advertiser's tables, for docs/ads.md.

python examples/ad_log.py FOLDER

`impressions.csv` ends with its last impression, so its newest rows lack most of their purchases.
`tomorrow.csv` is the next day, once all of its purchases are known.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from scipy.special import expit

DAY = 86_400
START = int(np.datetime64("2024-03-01", "s").astype(int))
WINDOW, MEAN_DELAY = 7 * DAY, 2 * DAY
POSITION_EFFECTS = np.array([0, -0.6, -1.1, -1.5])  # on the logit of a click, from position 1
ADS, USERS, GROUPS = 40, 2000, 4


@dataclass(frozen=True)
class Tables:
    impressions: pa.Table  # with every purchase, however late
    users: pa.Table
    ads: pa.Table
    click_at_top: np.ndarray  # each impression's true chance of a click at position 1
    buy_given_click: np.ndarray

    def rows(self, first_day: int, end_day: int, known_on: float = np.inf) -> pa.Table:
        """Return the impressions of some days, as the log has them at the start of a later day."""
        days, arrivals = (_days(self.impressions[name]) for name in ("time", "bought_at"))
        has_come = arrivals < known_on
        table = self.impressions.drop_columns(["buy", "bought_at"])
        table = table.append_column("buy", pa.array(has_come.astype(np.int8)))
        bought_at = pc.if_else(has_come, self.impressions["bought_at"], None)
        table = table.append_column("bought_at", bought_at)
        return table.filter((first_day <= days) & (days < end_day))


def make_tables(days: int, rows_a_day: int, seed: int = 0) -> Tables:
    random, count = np.random.default_rng(seed), days * rows_a_day
    age_groups, topics = random.integers(GROUPS, size=USERS), random.integers(GROUPS, size=ADS)
    appeal, price = random.normal(0, 0.5, ADS), random.uniform(5, 100, ADS).round()
    user, ad = random.integers(USERS, size=count), random.integers(ADS, size=count)
    # The old system put cheap ads first, whatever their appeal.
    place = np.clip(price[ad] / 25 + random.normal(0, 0.7, count), 0, 3).astype(int)
    at_top = -1.2 + appeal[ad] + 0.8 * (age_groups[user] == topics[ad])
    clicked = random.random(count) < expit(at_top + POSITION_EFFECTS[place])
    buy_given_click = expit(-0.3 - price[ad] / 50)
    bought = clicked & (random.random(count) < buy_given_click)

    times = START + np.sort(random.integers(days * DAY, size=count))
    fractions = random.random(count) * -np.expm1(-WINDOW / MEAN_DELAY)
    arrivals = times - (MEAN_DELAY * np.log1p(-fractions)).astype(int)
    impressions = {
        "time": pa.array(times, pa.timestamp("s")),
        "user_id": np.char.add("u", user.astype(str)),
        "ad_id": np.char.add("a", ad.astype(str)),
        "position": place + 1,
        "click": clicked.astype(np.int8),
        "buy": bought.astype(np.int8),
        "bought_at": pa.array(arrivals, pa.timestamp("s"), mask=~bought),
    }
    users = {
        "user_id": [f"u{n}" for n in range(USERS)],
        "age_group": np.array(["18-24", "25-39", "40-59", "60+"])[age_groups],
    }
    ads = {
        "ad_id": [f"a{n}" for n in range(ADS)],
        "topic": np.array(["games", "travel", "home", "health"])[topics],
        "price": price,
    }
    return Tables(*map(pa.table, (impressions, users, ads)), expit(at_top), buy_given_click)


def _days(times: pa.ChunkedArray) -> np.ndarray:
    return (times.cast(pa.int64()).to_numpy().astype(float) - START) / DAY


def main() -> None:
    folder, tables = Path(sys.argv[1]), make_tables(days=22, rows_a_day=10_000)
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(tables.rows(0, 21, known_on=21), folder / "impressions.csv")
    pyarrow.csv.write_csv(tables.rows(21, 22), folder / "tomorrow.csv")
    pyarrow.parquet.write_table(tables.users, folder / "users.parquet")
    pyarrow.csv.write_csv(tables.ads, folder / "ads.csv")


if __name__ == "__main__":
    main()
