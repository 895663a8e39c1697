//! The settings of a query, or of a session.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Or else it asks the live pipeline.
    pub branch: Option<String>,
    /// How many of the log's records it may read.
    pub scan_limit: u64,
    pub snap: bool,
    /// Whether each approximate column comes with its bounds.
    pub with_bounds: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options { branch: None, scan_limit: Options::SCAN_LIMIT, snap: false, with_bounds: false }
    }
}

impl Options {
    pub const SCAN_LIMIT: u64 = 5_000_000;

    /// For answers that must not come and go with the log.
    pub fn without_log(branch: Option<&str>) -> Options {
        Options { branch: branch.map(str::to_owned), scan_limit: 0, ..Options::default() }
    }

    /// `name` begins with `rekap.`. No `value` is the default one.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        match name {
            "rekap.branch" => self.branch = value.filter(|branch| !branch.is_empty()).map(str::to_owned),
            "rekap.scan_limit" => {
                let limit = value.map_or(Ok(Options::SCAN_LIMIT), str::parse);
                self.scan_limit = limit.ok().context("rekap.scan_limit is a whole number of records")?;
            }
            "rekap.snap" => match value.unwrap_or("off").to_lowercase().as_str() {
                "true" | "on" | "yes" | "1" => self.snap = true,
                "false" | "off" | "no" | "0" => self.snap = false,
                _ => bail!("rekap.snap is true or false"),
            },
            _ => bail!("there is no setting {name}; there are rekap.branch, rekap.scan_limit and rekap.snap"),
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<String> {
        self.clone().set(name, None)?;
        Ok(match name {
            "rekap.branch" => self.branch.clone().unwrap_or_default(),
            "rekap.scan_limit" => self.scan_limit.to_string(),
            _ => self.snap.to_string(),
        })
    }
}

/// `SET name = value`, `SET name TO value` or `RESET name`, with the name in lower case. Other spellings of
/// SET give their words as the name.
pub fn setting(sql: &str) -> Option<(String, Option<String>)> {
    use datafusion::sql::sqlparser::tokenizer::Token;
    let word = |(token, _): (Token, _)| match token {
        Token::SemiColon => None,
        Token::Word(word) => Some(word.value),
        Token::SingleQuotedString(text) => Some(text),
        other => Some(other.to_string()),
    };
    let words: Vec<_> = crate::sql::syntax::tokens(sql).ok()?.into_iter().filter_map(word).collect();
    let is = |word: &String, wanted: &[&str]| wanted.iter().any(|wanted| word.eq_ignore_ascii_case(wanted));
    let (_, mut words) = words.split_first().filter(|(verb, _)| is(verb, &["set", "reset"]))?;
    words = &words[words.iter().take(1).filter(|scope| is(scope, &["session", "local"])).count()..];
    let (name, value) = words.split_at(words.iter().position(|word| is(word, &["=", "to"])).unwrap_or(words.len()));
    let value = value.get(1..).filter(|value| !matches!(value, [word] if is(word, &["default"])));
    Some((name.concat().to_lowercase(), value.map(|value| value.concat())))
}
