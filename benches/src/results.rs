//! Statistics over samples, and ratios between implementations.

use crate::{
    measure::Sample,
    row::{BASELINE, Headline, Row},
};

/// The distribution of one implementation's samples in one row.
pub struct Summary {
    pub name: &'static str,
    /// One value per round, in order.
    pub values: Vec<f64>,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// Half the interquartile range, as a fraction of the median.
    pub spread: f64,
    /// The median of [`Sample::secondary`].
    pub secondary: Option<f64>,
}

impl Summary {
    pub fn new(name: &'static str, samples: &[Sample]) -> Self {
        let values = sort_values(samples.iter().map(|sample| sample.value));
        let secondary = sort_values(samples.iter().filter_map(|sample| sample.secondary));
        let median = compute_quantile(&values, 0.5);
        let range = compute_quantile(&values, 0.75) - compute_quantile(&values, 0.25);
        Self {
            name,
            values: samples.iter().map(|sample| sample.value).collect(),
            median,
            min: values[0],
            max: values[values.len() - 1],
            spread: if median > 0.0 { range / 2.0 / median } else { 0.0 },
            secondary: (!secondary.is_empty()).then(|| compute_quantile(&secondary, 0.5)),
        }
    }

    /// Returns the median over rounds of this cost divided by that of `other`.
    ///
    /// A shared host alternates between fast and slow periods. Pairing the samples of each round
    /// cancels that, whereas the two medians can fall in different periods.
    pub fn compute_ratio(&self, other: &Self) -> f64 {
        let ratios = self.values.iter().zip(&other.values).map(|(value, other)| value / other);
        compute_quantile(&sort_values(ratios), 0.5)
    }

    pub fn is_handbell(&self) -> bool {
        self.name.starts_with("handbell")
    }
}

pub fn sort_values(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

/// Interpolates linearly between the two nearest of `sorted_values`.
pub fn compute_quantile(sorted_values: &[f64], quantile: f64) -> f64 {
    let rank = quantile * (sorted_values.len() - 1) as f64;
    let (lower, upper) = (sorted_values[rank as usize], sorted_values[rank.ceil() as usize]);
    lower + (upper - lower) * rank.fract()
}

pub struct RowResult<'a> {
    pub row: &'a Row,
    /// Omits implementations that failed or were skipped.
    pub summaries: Vec<Summary>,
    pub failure_count: usize,
}

/// One handbell implementation and the best peer in the same row.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub result: &'a RowResult<'a>,
    pub handbell: &'a Summary,
    pub peer: &'a Summary,
}

impl Comparison<'_> {
    /// The peer's cost divided by handbell's. Above 1, handbell is better.
    pub fn lead(&self) -> f64 {
        self.peer.compute_ratio(self.handbell)
    }
}

impl RowResult<'_> {
    /// Returns `None` if `summary` is not handbell's or the row has no peer.
    pub fn compare_with_best_peer<'a>(&'a self, summary: &'a Summary) -> Option<Comparison<'a>> {
        let peers =
            self.summaries.iter().filter(|peer| !peer.is_handbell() && peer.name != BASELINE);
        let comparisons = peers.map(|peer| Comparison { result: self, handbell: summary, peer });
        comparisons.min_by(|a, b| a.lead().total_cmp(&b.lead())).filter(|_| summary.is_handbell())
    }

    /// The cost of `summary` divided by the baseline's, if the row has a baseline.
    pub fn compute_baseline_ratio(&self, summary: &Summary) -> Option<f64> {
        let baseline = self.summaries.iter().find(|summary| summary.name == BASELINE)?;
        Some(summary.compute_ratio(baseline))
    }
}

pub struct HeadlineResult<'a> {
    pub title: &'static str,
    /// The comparison with the lowest lead over all shapes and handbell implementations.
    pub lowest: Comparison<'a>,
    pub highest_lead: f64,
}

/// Omits headlines for which no comparison was measured.
pub fn select_headlines<'a>(
    headlines: &[Headline],
    results: &'a [RowResult],
) -> Vec<HeadlineResult<'a>> {
    let select = |headline: &Headline| {
        let mut comparisons = Vec::new();
        for result in results.iter().filter(|result| headline.includes(result.row)) {
            let summaries = result.summaries.iter();
            comparisons.extend(summaries.filter_map(|each| result.compare_with_best_peer(each)));
        }
        comparisons.sort_by(|a, b| a.lead().total_cmp(&b.lead()));
        Some(HeadlineResult {
            title: headline.title,
            lowest: *comparisons.first()?,
            highest_lead: comparisons.last()?.lead(),
        })
    };
    headlines.iter().filter_map(select).collect()
}
