"""`PlanReport`: the passes of one call of `Rollouts`, as `explain` prints them."""

from dataclasses import dataclass, field

from grpo_ops.step.planner import Pass, PassKind


@dataclass
class PlanReport:
    lengths: list[int]  # of all ranks' rows
    max_tokens: int
    runs: list[tuple[bool, list[list[Pass]]]] = field(default_factory=list)  # whether it trains, and each rank's passes

    def add(self, schedules: list[list[Pass]], *, trains: bool) -> None:
        if any(schedules):
            self.runs.append((trains, schedules))

    def __str__(self) -> str:
        lines = [f"Plan for {self._size_of(set(range(len(self.lengths))))}, with max_tokens={self.max_tokens:,}:"]
        skipped = set(range(len(self.lengths)))
        for trains, schedules in self.runs:
            passes = [each for passes in schedules for each in passes]
            rows = {row for each in passes for row in each.rows}
            skipped -= rows
            carried = sum(each.tokens for each in passes if each.kind is PassKind.KEEP)
            title = "with a backward pass" if trains else "without a backward pass"
            lines.append(f"  {title}: {self._size_of(rows)}; {_load(passes)}, and {carried:,} are carried")
        lines.append(f"  skipped: {self._size_of(skipped)}")
        for rank, own in enumerate(zip(*(schedules for _, schedules in self.runs), strict=True)):
            passes = [each for passes in own for each in passes]
            idle = sum(each.kind is PassKind.IDLE for each in passes)
            lines.append(f"  rank {rank}: {_load(passes)}" + (f", beside {idle} idle" if idle else ""))
        return "\n".join(lines)

    def _size_of(self, rows: set[int]) -> str:
        return f"{len(rows):,} row{'' if len(rows) == 1 else 's'} of {sum(self.lengths[row] for row in rows):,} tokens"


def _load(passes: list[Pass]) -> str:
    count = sum(each.kind is not PassKind.IDLE for each in passes)
    return f"{sum(each.tokens for each in passes):,} tokens run in {count:,} pass{'' if count == 1 else 'es'}"
