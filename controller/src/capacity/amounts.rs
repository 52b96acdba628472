//! These are amounts of a node's resources, in exact integers.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use compact_str::CompactString;
use rouse_shared::quantity::parse_milli;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

/// A quantity is kept in thousandths of its unit, rounded up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantity(u128);

const QUANTITY: &str = "a quantity that is not negative, such as \"250m\" or \"64Mi\"";

impl Quantity {
    /// Returns millicores of CPU, and whole units of anything else.
    pub fn of(self, resource: &str) -> u64 {
        let is_cpu = matches!(resource, "cpu" | "requests.cpu" | "limits.cpu");
        u64::try_from(if is_cpu { self.0 } else { self.0.div_ceil(1000) }).unwrap_or(u64::MAX)
    }
}

impl FromStr for Quantity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_milli(text.trim()).map(Self).ok_or_else(|| format!("expected {QUANTITY}"))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct QuantityVisitor;
        impl Visitor<'_> for QuantityVisitor {
            type Value = Quantity;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(QUANTITY)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
                Ok(Quantity(u128::from(number) * 1000))
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }
        }
        deserializer.deserialize_any(QuantityVisitor)
    }
}

/// A resource that is not named has the amount 0. CPU and memory have fields, because nearly
/// everything has only those.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts {
    pub cpu: u64,
    pub memory: u64,
    others: BTreeMap<CompactString, u64>,
}

impl Amounts {
    pub fn new(cpu: u64, memory: u64) -> Self {
        Self { cpu, memory, others: BTreeMap::new() }
    }

    pub fn with(mut self, resource: &str, amount: u64) -> Self {
        self.others.insert(resource.into(), amount);
        self
    }

    pub fn get(&self, resource: &str) -> u64 {
        match resource {
            "cpu" => self.cpu,
            "memory" => self.memory,
            other => self.others.get(other).copied().unwrap_or(0),
        }
    }

    /// Returns the resources that are named or above 0.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        let usual = [("cpu", self.cpu), ("memory", self.memory)]
            .into_iter()
            .filter(|(_, amount)| *amount > 0);
        usual.chain(self.others.iter().map(|(name, amount)| (&**name, *amount)))
    }

    /// Returns how often this fits between the two, and the resource that runs out first, or `None`
    /// if this is nothing.
    pub fn times_between(&self, used: &Self, total: &Self) -> Option<(u64, &str)> {
        let mut least: Option<(u64, &str)> = None;
        let mut consider = |name, each: u64, used: u64, total: u64| {
            if let Some(times) = total.saturating_sub(used).checked_div(each)
                && least.is_none_or(|(least, _)| times < least)
            {
                least = Some((times, name));
            }
        };
        consider("cpu", self.cpu, used.cpu, total.cpu);
        consider("memory", self.memory, used.memory, total.memory);
        for (name, each) in &self.others {
            consider(name, *each, used.get(name), total.get(name));
        }
        least
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    /// Takes from `other` what is 0 here.
    pub fn or(mut self, other: &Self) -> Self {
        self.combine(other, |own, theirs| if own > 0 { own } else { theirs });
        self
    }

    fn combine(&mut self, other: &Self, rule: fn(u64, u64) -> u64) {
        self.cpu = rule(self.cpu, other.cpu);
        self.memory = rule(self.memory, other.memory);
        for (name, amount) in &other.others {
            self.others.insert(name.clone(), rule(self.get(name), *amount));
        }
    }
}

impl<'de> Deserialize<'de> for Amounts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AmountsVisitor;
        impl<'de> Visitor<'de> for AmountsVisitor {
            type Value = Amounts;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object of quantities")
            }

            fn visit_unit<E: de::Error>(self) -> Result<Amounts, E> {
                Ok(Amounts::default())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Amounts, A::Error> {
                let mut amounts = Amounts::default();
                while let Some((name, quantity)) = map.next_entry::<CompactString, Quantity>()? {
                    match &*name {
                        "cpu" => amounts.cpu = quantity.of(&name),
                        "memory" => amounts.memory = quantity.of(&name),
                        _ => {
                            amounts.others.insert(name.clone(), quantity.of(&name));
                        }
                    }
                }
                Ok(amounts)
            }
        }
        deserializer.deserialize_any(AmountsVisitor)
    }
}
