//! The cost of decoding a record, and of folding a value into each summary.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Decimal128Array, Float64Array, Int64Array, StringArray};
use divan::Bencher;
use divan::counter::ItemsCount;
use rekap::format::JsonDecoder;
use rekap::log::{Record, Records};
use rekap::pipeline::Pipeline;
use rekap::summary::Kind;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const BATCH_ROWS: usize = 2048;
/// Enough different batches that the processor cannot learn their branches.
const BATCHES: usize = 64;
const CELLS: u32 = 100;

fn main() {
    divan::main();
}

fn sale(random: &mut fastrand::Rng, is_shuffled: bool) -> String {
    let mut fields = [
        format!(r#""event_id":"{}""#, uuid::Uuid::from_u128(random.u128(..))),
        format!(r#""ts":"2024-03-01T12:00:{:02}.{:03}Z""#, random.u8(..60), random.u16(..1000)),
        format!(r#""user_id":{}"#, random.u32(..1_000_000)),
        format!(r#""city":"city-{}""#, random.u32(..CELLS)),
        format!(r#""product":"sku-{}""#, 50_000f64.powf(random.f64()) as u32),
        format!(r#""amount":{:.2}"#, random.f64() * 200.0),
        format!(r#""latency_ms":{:.3}"#, random.f64() * 500.0),
        format!(r#""returning":{}"#, random.bool()),
    ];
    if is_shuffled {
        random.shuffle(&mut fields);
    }
    format!("{{{}}}", fields.join(","))
}

#[divan::bench(args = ["keys in order", "keys shuffled"])]
fn decode(bencher: Bencher, order: &str) {
    let pipeline = Pipeline::plan(include_str!("../examples/shop.sql")).unwrap();
    let mut decoder = JsonDecoder::new(&pipeline.sources[0].fields, &pipeline.sources[0].spelling).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut batch = || {
        let mut records = Records::default();
        for offset in 0..BATCH_ROWS as i64 {
            let sale = sale(&mut random, order == "keys shuffled");
            records.push(Record { offset, timestamp_ms: None, key: None, value: Some(sale.as_bytes()) });
        }
        records
    };
    let batches: Vec<_> = (0..BATCHES).map(|_| batch()).collect();
    bencher.counter(ItemsCount::new(BATCHES * BATCH_ROWS)).bench_local(|| {
        batches.iter().for_each(|records| drop(divan::black_box(decoder.decode(records, 0..BATCH_ROWS).unwrap())));
    });
}

#[divan::bench(args = [Kind::Count, Kind::Sum, Kind::Min, Kind::Max, Kind::Moments, Kind::Distinct, Kind::Quantiles, Kind::top(10)])]
fn fold(bencher: Bencher, kind: Kind) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut batch = || {
        let cells: Vec<_> = (0..BATCH_ROWS).map(|_| random.u32(..CELLS)).collect();
        let skewed = (0..BATCH_ROWS).map(|_| 50_000f64.powf(random.f64()));
        let values: ArrayRef = match kind {
            Kind::TopK { .. } => Arc::new(StringArray::from_iter_values(skewed.map(|n| format!("sku-{}", n as u32)))),
            Kind::Moments | Kind::Quantiles => Arc::new(Float64Array::from_iter_values(skewed)),
            Kind::Distinct => Arc::new(Int64Array::from_iter_values(skewed.map(|n| (n * 20.0) as i64))),
            _ => Arc::new(Decimal128Array::from_iter_values(skewed.map(|n| n as i128))),
        };
        (values, cells)
    };
    let batches: Vec<_> = (0..BATCHES).map(|_| batch()).collect();
    let mut column = kind.column(batches[0].0.data_type());
    column.grow(CELLS as usize);
    bencher.counter(ItemsCount::new(BATCHES * BATCH_ROWS)).bench_local(|| {
        batches.iter().for_each(|(values, cells)| column.update(values, &[cells]).unwrap());
    });
}
