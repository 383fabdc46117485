// Dividing the work by the lengths on the device.
//
// A group is some consecutive rows, and a team is the warps that score them against the same keys. A section is some
// consecutive groups, whose tiles are laid end to end and cut into equal shares for its teams. In decode all groups are
// one section, so a long request gets more teams than a short one. In prefill each is a section of its own.
#pragma once
#include "kernels/portable/token_scores/config.cuh"

// The part [from, to) of a group's `cost`.
struct Share {
  int group;
  u32 from, to, cost;

  // Where that part of `count` things starts or ends. Neighbouring shares round alike.
  KS_INLINE int first_of(int count) const { return at(from, count); }
  KS_INLINE int end_of(int count) const { return at(to, count); }
  KS_INLINE int at(u32 place, int count) const {
    return place == 0 ? 0 : place >= cost ? count : min(count, int(__fdividef(place + 0.5f, cost) * count));
  }
};

// In tiles, with something for filling. It need not be exact.
KS_INLINE u32 cost_of(const Params& p, int group) {
  const int first = group * p.group_rows, last = min(first + p.group_rows, int(p.count)) - 1;
  int longest = max(Row(p, first).to_score(p), Row(p, last).to_score(p));
#pragma unroll 1
  for (int row = first + 1; !KS_EVEN_ROWS && row < last; ++row) longest = max(longest, Row(p, row).to_score(p));
  return max(1, (longest + KEYS - 1) / KEYS + (p.fill ? p.width / (16 * KEYS) : 0));
}

// The last sections go first, as a prompt's last rows are its longest.
template <class Visit>
KS_INLINE void each_share(const Params& p, u32 team, Visit visit) {
  const int groups = (p.count + p.group_rows - 1) / p.group_rows;
  const u32 sections = (groups + p.section_groups - 1) / p.section_groups, member = team / sections;
  const int first = (sections - 1 - team % sections) * p.section_groups, end = min(first + p.section_groups, groups);
  const auto own_cost = [&](int base) {
    return cost_of(p, min(base + warp::lane(), end - 1)) * (base + warp::lane() < end);
  };
  u32 total = 0;
#pragma unroll(KS_EVEN_ROWS ? 4 : 1)
  for (int base = first; base < end; base += 32) total += own_cost(base);
  total = warp::reduce_add(total);
  const u32 size = max((total + p.section_teams - 1) / p.section_teams, u32(p.least_tiles));
  u32 from = member * size;
  if (from >= total) return;
  Share share;
#pragma unroll 1
  for (int base = first;; base += 32) {
    const u32 cost = own_cost(base), stop = warp::inclusive_scan(cost);
    if (const u32 met = warp::ballot(from < stop)) {
      const int lane = __ffs(met) - 1;
      const u32 within = from - warp::shfl(stop - cost, lane);
      share = {base + lane, within, within + min(size, total - member * size), warp::shfl(cost, lane)};
      break;
    }
    from -= warp::shfl(stop, 31);
  }
#pragma unroll 1
  while (visit(share), share.to > share.cost)
    share = {share.group + 1, 0, share.to - share.cost, cost_of(p, share.group + 1)};
}
