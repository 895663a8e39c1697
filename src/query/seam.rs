//! Which builds serve which times.
//!
//! A build serves from its seam on. Before that an earlier build serves, if it means the same for
//! everything that the query uses, or if the two have been joined on purpose.

use std::sync::Arc;

use anyhow::Result;

use super::matching::{Match, dimension_column};
use super::program::{Program, Reading};
use super::time_rules::Fit;
use super::{Purpose, View};
use crate::pipeline::{Measure, Summary};
use crate::sql::display;
use crate::store::BuildId;
use crate::time::{EVENT_TIMES, Micros};

/// Each one that is tried costs a read.
const MAX_SPLICES: usize = 16;

/// Why a build is read.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Latest,
    /// It answers the query as the later one would.
    Alike,
    Joined,
}

pub struct Splicer<'a, 'v> {
    pub view: &'v View<'v>,
    pub purpose: Purpose,
    pub matched: &'a Match,
    pub program: &'a Program,
}

/// One way to answer: readings of disjoint times, the earliest first.
pub type Splice<'a> = Vec<Reading<'a>>;

impl<'a> Splicer<'a, '_> {
    /// The ways to answer from `build` and its history, the best first. None if the seam is in the way.
    pub fn splices(&self, build: BuildId) -> Result<Vec<Splice<'a>>> {
        let summary = &self.matched.summary;
        let reading = Reading {
            program: self.program,
            purpose: self.purpose,
            build,
            summary: summary.clone(),
            index: self.view.index(&summary.source),
            window: Micros::MIN..Micros::MAX,
            dimensions: (0..summary.dimensions.len()).map(Some).collect(),
            measures: self.matched.measures.clone(),
        };
        self.splices_of(reading, Role::Latest)
    }

    fn splices_of(&self, reading: Reading<'a>, role: Role) -> Result<Vec<Splice<'a>>> {
        let build = &self.view.builds.catalog.builds[&reading.build];
        let end = reading.window.end;
        let from = |start| Reading { window: start..end, ..reading.clone() };
        if !self.program.time.wants_any_of(EVENT_TIMES.start..build.seam.min(end))? {
            return Ok(vec![vec![from(build.seam)]]);
        }
        // Each level switches at its first boundary from the seam on, and the query reads the
        // coarsest level that it can.
        let zone = reading.summary.source.spelling.zone;
        let around_seam: Vec<_> =
            reading.summary.tilt.levels().iter().rev().map(|level| level.width.bucket(build.seam - 1, zone)).collect();
        let mut switches: Vec<_> = around_seam.iter().zip(self.program.time.fits(&around_seam)?).collect();
        let too_coarse = switches.iter().take_while(|(_, fit)| *fit == Fit::Split).count();
        switches[..too_coarse].reverse();
        switches.rotate_left(too_coarse);

        // A build lists all of its history, so a search goes further back only where a join leads.
        let is_joined_here = self.view.edition.joined.contains(&reading.build);
        let searched = match role {
            Role::Latest => &build.earlier[..],
            _ if is_joined_here || role == Role::Joined => &build.earlier[..build.earlier.len().min(1)],
            _ => &[],
        };
        let roles =
            [Role::Alike, Role::Joined].into_iter().take(1 + usize::from(is_joined_here || role == Role::Joined));
        let mut splices = Vec::new();
        for (role, &earlier) in roles.flat_map(|role| searched.iter().map(move |earlier| (role, earlier))) {
            let Some(before) = self.reading_of(earlier, &reading, role == Role::Joined) else { continue };
            for switch in switches.iter().map(|(bucket, _)| bucket.end.min(end)) {
                if splices.len() >= MAX_SPLICES {
                    break;
                }
                for mut splice in self.splices_of(Reading { window: Micros::MIN..switch, ..before.clone() }, role)? {
                    splice.push(from(switch));
                    splices.push(splice);
                }
            }
        }
        Ok(splices)
    }

    /// The reading of an earlier build that stands for `later`, if it has all that the query uses.
    fn reading_of(&self, build: BuildId, later: &Reading<'a>, is_joined: bool) -> Option<Reading<'a>> {
        let (old, new): (&Arc<Summary>, &Summary) = (self.view.builds.summary(build), &later.summary);
        let in_new_words = |expr| old.source.translate(expr, &new.source);
        let has_same_filters = old.filters.len() == new.filters.len()
            && old
                .filters
                .iter()
                .all(|filter| in_new_words(filter).is_some_and(|filter| new.filters.contains(&filter)));
        // With another event time, one cut through both would count some events twice and others never.
        (old.source.has_same_events(&new.source) && (is_joined || has_same_filters)).then_some(())?;

        let twin_dimension = |number: usize| {
            let (expr, kind) = &new.dimensions[number];
            let alike = old.dimensions.iter().position(|(theirs, _)| in_new_words(theirs).as_ref() == Some(expr));
            let looks_alike = || {
                old.dimensions
                    .iter()
                    .position(|(theirs, their_kind)| their_kind == kind && display(theirs) == display(expr))
            };
            alike.or_else(|| looks_alike().filter(|_| is_joined))
        };
        let twin_measure = |number: usize| {
            let measure = &new.measures[number];
            let alike = old
                .measures
                .iter()
                .position(|theirs| theirs.translated(&old.source, &new.source).as_ref() == Some(measure));
            alike.or_else(|| counterpart(old, new, number).filter(|_| is_joined))
        };
        let dimensions: Vec<_> = later.dimensions.iter().map(|number| twin_dimension((*number)?)).collect();
        let used = self.matched.filters.iter().chain(&self.matched.keys).flat_map(|expr| expr.column_refs());
        let is_missing = |name: &str| {
            dimensions.iter().enumerate().any(|(number, twin)| twin.is_none() && dimension_column(number) == name)
        };
        (!used.into_iter().any(|column| is_missing(&column.name))).then_some(())?;
        let measures = later.measures.iter().map(|&number| twin_measure(number)).collect::<Option<_>>()?;
        Some(Reading { build, summary: old.clone(), dimensions, measures, ..later.clone() })
    }
}

/// The old measure that a changed one took over from: the one that is written alike, or else the only
/// one of its kind and type to have gone, if this is the only one to have come.
fn counterpart(old: &Summary, new: &Summary, number: usize) -> Option<usize> {
    let written = |measure: &Measure| (measure.kind.clone(), measure.expressions().map(display).collect::<Vec<_>>());
    let measure = &new.measures[number];
    let can_merge = |other: &Measure| (&other.kind, &other.input_types) == (&measure.kind, &measure.input_types);
    let only_in = |summary: &Summary, other: &Summary| {
        let is_unmatched = |measure: &Measure| other.measures.iter().all(|theirs| written(theirs) != written(measure));
        let mut unmatched = (0..summary.measures.len())
            .filter(|&at| can_merge(&summary.measures[at]) && is_unmatched(&summary.measures[at]));
        unmatched.next().filter(|_| unmatched.next().is_none())
    };
    let written_alike = old.measures.iter().position(|theirs| can_merge(theirs) && written(theirs) == written(measure));
    written_alike.or_else(|| only_in(old, new).filter(|_| only_in(new, old) == Some(number)))
}
