//! Holds each tenant to its `max_tokens_per_minute`, by the engines' counts.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;

use crate::schedule::TenantId;

#[derive(Debug)]
struct Account {
    /// What time has not yet made up for.
    spent: f64,
    /// The tenant's total when it last asked, and when that was.
    counted: u64,
    asked: Instant,
}

#[derive(Debug, Default)]
pub struct TokenLimits(Mutex<BTreeMap<TenantId, Account>>);

impl TokenLimits {
    /// `counted` are the tokens of its finished requests, and `promised` those of its prompts in flight.
    /// A request is let in while any are left, so that one larger than the limit is still served.
    pub fn allows(
        &self,
        tenant: TenantId,
        a_minute: u64,
        [counted, promised]: [u64; 2],
        now: Instant,
    ) -> bool {
        let mut accounts = self.0.lock();
        let account = accounts.entry(tenant).or_insert(Account { spent: 0.0, counted, asked: now });
        let earned =
            a_minute as f64 * now.saturating_duration_since(account.asked).as_secs_f64() / 60.0;
        let spent =
            (account.spent + counted.saturating_sub(account.counted) as f64 - earned).max(0.0);
        *account = Account { spent, counted, asked: now };
        spent + (promised as f64) < a_minute as f64
    }

    pub fn retain(&self, is_limited: impl Fn(TenantId) -> bool) {
        self.0.lock().retain(|tenant, _| is_limited(*tenant));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_tenant_waits_off_what_it_took_beyond_its_limit_and_saves_up_one_minute_at_most() {
        let (limits, start) = (TokenLimits::default(), Instant::now());
        for (seconds, tokens, is_allowed) in [
            (0, [5000, 0], true),
            (0, [5000, 600], false),
            (0, [5900, 0], false),
            (29, [5900, 0], false),
            (31, [5900, 0], true),
            (1000, [5900, 0], true),
            (1000, [6500, 0], false),
        ] {
            let now = start + Duration::from_secs(seconds);
            assert_eq!(limits.allows(TenantId(1), 600, tokens, now), is_allowed, "{seconds}");
        }
    }
}
